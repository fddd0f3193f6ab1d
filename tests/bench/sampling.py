# SPDX-License-Identifier: GPL-2.0
"""A flat profile of a loop, from the kernel's CPU-clock event. The guest has no perf tool."""

import ctypes
import mmap
import os
import re
import struct
import sys
from bisect import bisect_right
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import median

from model import Boot, Probe, Sampler
from probes import Loop

SYS_PERF_EVENT_OPEN = 298
PERF_TYPE_SOFTWARE, PERF_SAMPLE_IP, PERF_RECORD_SAMPLE = 1, 1, 9
EXCLUDE_USER, EXCLUDE_IDLE = 1 << 4, 1 << 7
DATA_HEAD_OFFSET = 1024
RING_PAGES = 128
# Primes, so that the samples do not keep step with a loop.
PERIOD_NSECS = {Boot.COUNT: 100_003, Boot.WALL: 500_009}
RUNS = {Boot.COUNT: 25, Boot.WALL: 75}
LINES = 24


@cache
def symbols() -> list[tuple[int, str]]:
    lines = map(str.split, Path("/proc/kallsyms").read_text().splitlines())
    return sorted((int(words[0], 16), words[2]) for words in lines if words[1] in "tTW")


def readable(name: str) -> str:
    """The identifiers of a mangled Rust name, without its crates' hashes."""
    if not name.startswith("_R"):
        return name
    rest, parts = re.sub(r"Cs\w+?_|B\w{0,3}?_", " ", name), []
    while match := re.search(r"([1-9]\d*)_?", rest):
        end = match.end() + int(match[1])
        parts.append(rest[match.end():end])
        rest = rest[end:]
    return "::".join(parts)[-90:]


def addresses(ring: mmap.mmap) -> list[int]:
    """The ring is read only once, and never wraps."""
    (head,) = struct.unpack_from("Q", ring, DATA_HEAD_OFFSET)
    found, at = [], mmap.PAGESIZE
    while at < mmap.PAGESIZE + head:
        kind, _, size, address = struct.unpack_from("IHHQ", ring, at)
        if kind == PERF_RECORD_SAMPLE:
            found.append(address)
        at += size
    return found


def print_profile(probe: Probe, sampler: Sampler, boot: Boot) -> None:
    """Shares the cost of one operation out among the functions that ran on CPU 0."""
    if not isinstance(probe, Loop):
        return
    attr = struct.pack("IIQQQQQ", PERF_TYPE_SOFTWARE, 64, 0, PERIOD_NSECS[boot], PERF_SAMPLE_IP,
                       0, EXCLUDE_USER | EXCLUDE_IDLE).ljust(64, b"\0")
    cost = median(sampler().cost for _ in range(5))
    event = ctypes.CDLL(None, use_errno=True).syscall(SYS_PERF_EVENT_OPEN, attr, -1, 0, -1, 0)
    if event < 0:
        raise OSError(ctypes.get_errno(), "perf_event_open")
    with mmap.mmap(event, (1 + RING_PAGES) * mmap.PAGESIZE) as ring:
        for _ in range(RUNS[boot]):
            sampler()
        found = addresses(ring)
    os.close(event)
    table = symbols()
    names = Counter(table[bisect_right(table, (address + 1, "")) - 1][1] for address in found)
    print(f"    {probe.name} {probe.args}: {cost:,.0f} by {boot.value}", file=sys.stderr)
    for name, count in names.most_common(LINES):
        print(f"    {cost * count / len(found):10,.0f}  {readable(name)}", file=sys.stderr)
