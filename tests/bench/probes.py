# SPDX-License-Identifier: GPL-2.0
"""The ways to measure one side of a case. They run in the guest."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from model import Boot, Sample, Sampler

CONTROL_FILE = "/sys/kernel/debug/ibal_bench"
RXE, NULL_DIRECT, NULL_IOMMU = "rxe0", "null_direct", "null_iommu"
SAMPLE_NSECS = 20_000_000
# Allocations come in multiples of this, and the count of free pages wavers by less.
BYTES_STEP = 8


class Fixture:
    """A loop that is set up in the kernel. control.c describes the commands."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.name = name

    def command(self, *words: object) -> None:
        text = " ".join(map(str, words))
        try:
            os.write(self.descriptor, text.encode())
        except OSError as error:
            raise OSError(error.errno, f"{self.name}: '{text}': {error.strerror}") from None

    def run(self, boot: Boot, threads: int, count: int) -> Sample:
        self.command("run", threads, count)
        nsecs, idle_nsecs, stack_bytes = map(int, os.pread(self.descriptor, 72, 0).split())
        # The clock goes on while the CPU is halted, and those are no instructions.
        return Sample(nsecs - idle_nsecs if boot is Boot.COUNT else nsecs, stack_bytes)


@contextmanager
def set_up(device: str, name: str, args: tuple[int, ...]) -> Iterator[Fixture]:
    with open(CONTROL_FILE, "r+b", buffering=0) as file:
        fixture = Fixture(file.fileno(), name)
        fixture.command("setup", device, name, *args)
        yield fixture


@dataclass(frozen=True)
class Loop:
    """A kernel loop, repeated for 20 ms. One pass of it is `operations` operations."""

    name: str
    args: tuple[int, ...] = ()
    threads: int = 1
    operations: int = 1
    device: str = RXE

    @contextmanager
    def open(self, boot: Boot) -> Iterator[Sampler]:
        with set_up(self.device, self.name, self.args) as fixture:
            def nsecs(count: int) -> float:
                return fixture.run(boot, self.threads, count).cost

            # This is also the warm-up. The least of three keeps a stall from ending it early.
            count = 1
            while (took := min(nsecs(count) for _ in range(3))) < SAMPLE_NSECS / 8:
                count *= 4
            count = max(1, round(count * SAMPLE_NSECS / took))
            yield lambda: Sample(nsecs(count) / (count * self.operations))


@dataclass(frozen=True)
class Once:
    """A kernel loop that uses its set-up up in one pass."""

    name: str
    args: tuple[int, ...] = ()
    device: str = RXE

    def open(self, boot: Boot) -> AbstractContextManager[Sampler]:
        def sample() -> Sample:
            with set_up(self.device, self.name, self.args) as fixture:
                return fixture.run(boot, 1, 1)

        return nullcontext(sample)


def free_bytes() -> int:
    """Free pages, with those on the per-CPU lists, which MemFree leaves out."""
    counts = re.findall(r"(?:pages free|count:) +(\d+)", Path("/proc/zoneinfo").read_text())
    return sum(map(int, counts)) * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Memory:
    """The memory for each of the `entries` that a loop's set-up makes, less that of `beyond`."""

    name: str
    args: tuple[int, ...]
    entries: int
    beyond: "Memory | None" = None
    device: str = RXE

    @contextmanager
    def open(self, boot: Boot) -> Iterator[Sampler]:
        # Nothing is freed before the end, so that no sample reuses another's slabs.
        with ExitStack() as kept:
            def bytes_each(probe: Memory) -> float:
                before = free_bytes()
                kept.enter_context(set_up(probe.device, probe.name, probe.args))
                used = (before - free_bytes()) / probe.entries
                return used - bytes_each(probe.beyond) if probe.beyond else used

            # Lets earlier cases' deferred frees end, and fills the holes that they left.
            time.sleep(1)
            bytes_each(self)
            yield lambda: Sample(round(bytes_each(self) / BYTES_STEP) * BYTES_STEP)


@dataclass(frozen=True)
class Budget:
    """A baseline that is a limit, not a measurement."""

    cost: float

    def open(self, boot: Boot) -> AbstractContextManager[Sampler]:
        return nullcontext(lambda: Sample(self.cost))
