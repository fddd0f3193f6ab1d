# SPDX-License-Identifier: GPL-2.0
"""Whole I/Os through a fast-registration pool."""

from model import Case, in_both
from probes import Loop


def _cycle(name: str, loop: str, length: int) -> Case:
    return Case(name, target=1.03, pairs=in_both(lambda language: (
        Loop(f"{language}/{loop}", (length,)),
        Loop(f"base/{loop}", (length,)),
    )))


CASES = [
    _cycle("io_cycle_4k", "io_cycle", 4096),
    _cycle("io_cycle_lazy", "io_lazy", 4096),
]
