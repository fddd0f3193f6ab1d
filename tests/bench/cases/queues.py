# SPDX-License-Identifier: GPL-2.0
"""Many queues and reserves on one pool, on the null provider."""

from model import Case
from probes import NULL_DIRECT, Loop, Once


def _close(name: str, reserves: bool) -> Case:
    def probe(queues: int) -> Once:
        return Once("c/close", (queues, int(reserves)), NULL_DIRECT)

    return Case(name, {"c": (probe(1000), probe(100))}, target=12, rounds=3)


def _borrow(reserves: int) -> Loop:
    return Loop("c/borrow", (reserves, 1), device=NULL_DIRECT)


CASES = [
    _close("close_scale", reserves=False),
    _close("close_scale_reserves", reserves=True),
    Case("reserve_scale", {"c": (_borrow(2000), _borrow(10))}, target=1.1),
]
