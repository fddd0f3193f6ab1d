# SPDX-License-Identifier: GPL-2.0
"""Gives the guest's kernel its TSC frequency, and checks that its clock then follows the host's.

The kernel's own calibration counts reads of an emulated timer. On a busy host it can be off by a
factor of 15, and every time-out with it.
"""

import ctypes
import mmap
import time
from pathlib import Path

# Under -icount the TSC counts nanoseconds. Otherwise QEMU passes on the host's.
ICOUNT_KHZ = 1_000_000

# rdtsc; shl $32, %rdx; or %rdx, %rax; ret
_READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")

_TOLERANCE = 0.01
# /proc/uptime and a file's time are each as coarse as a tick.
_RESOLUTION_SECONDS = 0.03


def host_tsc_khz() -> int:
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(_READ_TSC)
    read_tsc = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(code)))

    def sample() -> tuple[int, int]:
        """Nanoseconds and cycles, from the try that was interrupted least."""
        tries = [(time.monotonic_ns(), read_tsc(), time.monotonic_ns()) for _ in range(100)]
        before, cycles, after = min(tries, key=lambda times: times[2] - times[0])
        return (before + after) // 2, cycles

    start, first = sample()
    time.sleep(0.05)
    end, last = sample()
    return round((last - first) * 1e6 / (end - start))


class Check:
    """Compares the guest's uptime with the times of the files that run-command's tick() makes.

    Each file's time lies between two readings of the guest's, so a stall of either side can only
    widen the bounds, and never fail a good clock.
    """

    def __init__(self, exchange: Path) -> None:
        self.exchange = exchange
        self.wall_offset = time.time() - time.monotonic()

    def fault(self) -> str | None:
        ticks = [line.split() for line in (self.exchange / "ticks").read_text().split("\n")[:-1]]
        if len(ticks) < 2:
            return None
        (first, *start), (last, *end) = ticks[0], ticks[-1]
        host = self._time_of(last) - self._time_of(first)
        least, most = float(end[0]) - float(start[1]), float(end[1]) - float(start[0])
        # File times follow the host's wall clock, which somebody may have set meanwhile.
        step = abs(time.time() - time.monotonic() - self.wall_offset)
        slack = _TOLERANCE * host + _RESOLUTION_SECONDS + step
        if least - slack <= host <= most + slack:
            return None
        return f"the guest's clock is wrong: it counted {most:.2f} s in {host:.2f} s"

    def _time_of(self, tick: str) -> float:
        return (self.exchange / f"tick-{tick}").stat().st_mtime
