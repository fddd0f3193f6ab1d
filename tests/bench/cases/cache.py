# SPDX-License-Identifier: GPL-2.0
"""The registration cache. A loop's arguments are its ranges and the cache's entries."""

from model import Case, in_both
from probes import Loop

BARE = Loop("base/reg_user_mr", (1024,))


def hit(language: str, entries: int) -> Loop:
    return Loop(f"{language}/cache_hit", (entries, entries))


CASES = [
    Case("cache_hit", target=0.015, pairs=in_both(lambda language: (hit(language, 1000), BARE))),
    Case("cache_miss", target=1.2, pairs=in_both(lambda language: (
        Loop(f"{language}/cache_miss", (1024, 1000)), BARE,
    ))),
    Case("cache_scale", target=1.5, pairs=in_both(lambda language: (
        hit(language, 100_000), hit(language, 1000),
    ))),
]
