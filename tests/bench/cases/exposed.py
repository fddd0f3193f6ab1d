# SPDX-License-Identifier: GPL-2.0
"""Whole I/Os on a queue of ibal's own, on the null provider."""

from model import Case
from probes import NULL_DIRECT, Loop


def _batch(loop: str) -> Loop:
    return Loop(loop, (1,), operations=32, device=NULL_DIRECT)


CASES = [Case("rust_io_4k", {"rust": (_batch("rust/exposed"), _batch("base/request"))}, 1.15)]
