# SPDX-License-Identifier: GPL-2.0
"""The object tree."""

from model import Case, in_both
from probes import Once

CASES = [
    Case("teardown_scale", target=12, rounds=3, pairs=in_both(lambda language: (
        Once(f"{language}/teardown", (100_000,)),
        Once(f"{language}/teardown", (10_000,)),
    ))),
]
