# SPDX-License-Identifier: GPL-2.0
"""The drop-in for ib_mr_pool."""

from model import Case, Pairs, Unit
from probes import Loop

# A queue of the NVMe host has 128 MRs by default.
_ENTRIES = 128


def _against_the_core(loop: str, threads: int = 1, burst: int = 1) -> Pairs:
    def probe(side: str) -> Loop:
        return Loop(f"{side}/{loop}", (_ENTRIES, 0, burst), threads, burst)

    return {"c": (probe("drop_in"), probe("base"))}


CASES = [
    Case("drop_in_get_put", _against_the_core("mr_get_put")),
    Case("drop_in_burst", _against_the_core("mr_burst", burst=64)),
    Case("drop_in_cross_cpu", _against_the_core("mr_relay", threads=2, burst=32),
         unit=Unit.NANOSECONDS),
]
