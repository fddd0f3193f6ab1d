# SPDX-License-Identifier: GPL-2.0
"""The registration cache. cache.c describes the loops' arguments."""

from model import Case, Pairs, in_both
from probes import Loop

COVERING, REMOTE, LAZY = 1, 2, 4


def hit(language: str, entries: int, huge: bool = False) -> Loop:
    return Loop(f"{language}/cache_hit", (entries, entries, int(huge)))


def hit_part(language: str, entries: int) -> Loop:
    return Loop(f"{language}/cache_hit_part", (entries, entries, 0, COVERING))


def remote(language: str, kind: str, ranges: int, lazy: bool = False) -> Loop:
    """Rust has a loop for each set of rights, which are constants there as in a ULP."""
    suffix = "" if language == "c" else "_lazy" if lazy else "_remote"
    return Loop(f"{language}/cache_{kind}{suffix}", (ranges, 1000, 0, REMOTE | LAZY * lazy))


def bare(huge: bool) -> Loop:
    return Loop("base/reg_user_mr", (1024, 0, int(huge)))


def hits(huge: bool) -> Pairs:
    return in_both(lambda language: (hit(language, 1000, huge), bare(huge)))


def misses(huge: bool) -> Pairs:
    return in_both(lambda language: (
        Loop(f"{language}/cache_miss", (1024, 1000, int(huge))), bare(huge),
    ))


CASES = [
    Case("cache_hit", target=0.015, pairs=hits(huge=False)),
    Case("cache_miss", target=1.2, pairs=misses(huge=False)),
    Case("cache_hit_lazy", pairs=in_both(lambda language: (
        remote(language, "hit", 1000, lazy=True), bare(huge=False),
    ))),
    Case("cache_hit_remote", pairs=in_both(lambda language: (
        remote(language, "hit", 1000), bare(huge=False),
    ))),
    Case("cache_rekey", pairs=in_both(lambda language: (
        remote(language, "hit", 1000), Loop("base/rekey"),
    ))),
    Case("cache_miss_remote", pairs=in_both(lambda language: (
        remote(language, "miss", 1024), bare(huge=False),
    ))),
    Case("cache_scale", target=1.5, pairs=in_both(lambda language: (
        hit(language, 100_000), hit(language, 1000),
    ))),
    Case("cache_scale_part", target=1.5, pairs=in_both(lambda language: (
        hit_part(language, 100_000), hit_part(language, 1000),
    ))),
    Case("cache_hit_huge", pairs=hits(huge=True)),
    Case("cache_miss_huge", pairs=misses(huge=True)),
]
