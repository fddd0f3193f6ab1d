# SPDX-License-Identifier: GPL-2.0
"""MAD pools."""

from model import Case, Unit, in_both
from pool_cases import BURST, ENTRIES, against_baseline
from probes import Budget, Loop, Memory

# Enough that a pool's fixed part is a byte or two for each.
_WEIGHED = 32_768
_KZALLOC = Loop("base/mad_kzalloc")

CASES = [
    Case("mad_get_put", against_baseline("mad_get_put"), target=0.25),
    Case("mad_bytes", target=1, unit=Unit.BYTES, rounds=3, pairs=in_both(lambda language: (
        Memory(f"{language}/mad_get_put", (_WEIGHED,), _WEIGHED), Budget(512),
    ))),
    # A ULP in Rust never sees a segment: the queue makes it.
    Case("mad_kzalloc_map", {
        "c": (Loop("c/mad_get_sge_put", (ENTRIES,)), _KZALLOC),
        "rust": (Loop("rust/mad_get_put", (ENTRIES,)), _KZALLOC),
    }),
    Case("mad_burst", against_baseline("mad_burst", burst=BURST)),
    Case("mad_cross_cpu", against_baseline("mad_relay", threads=2, burst=BURST),
         unit=Unit.NANOSECONDS),
    Case("mad_nearly_empty", against_baseline("mad_burst", burst=4, spare=4)),
    Case("mad_nearly_empty_2cpu", against_baseline("mad_burst", threads=2, burst=2, spare=4),
         unit=Unit.NANOSECONDS),
]
