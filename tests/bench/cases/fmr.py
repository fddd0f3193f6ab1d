# SPDX-License-Identifier: GPL-2.0
"""FMR pools."""

from model import Case, in_both
from probes import Loop

CASES = [
    Case("fmr_hit", target=0.04, pairs=in_both(lambda language: (
        Loop(f"{language}/fmr_hit"), Loop("base/fmr_round_trip"),
    ))),
]
