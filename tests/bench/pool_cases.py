# SPDX-License-Identifier: GPL-2.0
"""Comparisons on the loops of pool_loops.h and pool_loops.rs."""

from model import Pairs, in_both
from probes import Loop

ENTRIES = 1024
BURST = 64


def against_baseline(loop: str, threads: int = 1, burst: int = 1, spare: int = ENTRIES) -> Pairs:
    """Ours against "base/LOOP", with all but `spare` of each pool's entries out."""
    def probe(side: str) -> Loop:
        return Loop(f"{side}/{loop}", (ENTRIES, ENTRIES - spare, burst), threads, burst)

    return in_both(lambda language: (probe(language), probe("base")))
