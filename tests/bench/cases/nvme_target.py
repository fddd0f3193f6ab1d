# SPDX-License-Identifier: GPL-2.0
"""samples/nvme_target against nvmet-rdma on brd, with the stock host on rxe.

A sample is all that the guest does for a command, so both sides include the host's work and rxe's.
Both targets poll their CQs on a workqueue, and take 4 KiB of data in a capsule.
"""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from model import Boot, Case, Sample, Sampler

MEBIBYTES = 8
COMMANDS = 320
TIME_LIMIT = 120
CONFIGFS, TRACING = Path("/sys/kernel/config"), Path("/sys/kernel/tracing")
# rxe's functions, and the CQ of each call. Only the host's CQs are polled in a softirq, which is 0.
KPROBES = {
    "rxe_post_send": "ibqp->send_cq->poll_ctx",
    "rxe_post_recv": "ibqp->recv_cq->poll_ctx",
    "rxe_cq_post": "cq->ibcq.poll_ctx",
}

Target = Callable[[ExitStack, str, int], None]


def run(*command: str) -> None:
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        raise OSError(f"{' '.join(command)} failed")


def configure(directory: Path, **settings: object) -> None:
    for name, value in settings.items():
        (directory / name).write_text(str(value))


def ours(stack: ExitStack, nqn: str, port: int) -> None:
    run("modprobe", "ibal_nvme_target")
    stack.callback(run, "rmmod", "ibal_nvme_target")
    configure(CONFIGFS / "ibal_nvme_target", nqn=nqn, size=MEBIBYTES,
              address=f"{os.environ['RXE_IP4']}:{port}", enable=1)


def nvmet(stack: ExitStack, nqn: str, port: int) -> None:
    run("modprobe", "brd", "rd_nr=1", f"rd_size={MEBIBYTES * 1024}")
    run("modprobe", "nvmet-rdma")
    subsystem, listener = CONFIGFS / "nvmet/subsystems" / nqn, CONFIGFS / "nvmet/ports/1"
    for directory in subsystem, subsystem / "namespaces/1", listener:
        directory.mkdir()
        stack.callback(directory.rmdir)
    configure(subsystem, attr_allow_any_host=1)
    configure(subsystem / "namespaces/1", device_path="/dev/ram0", enable=1)
    configure(listener, addr_trtype="rdma", addr_adrfam="ipv4", addr_traddr=os.environ["RXE_IP4"],
              addr_trsvcid=port)
    link = listener / "subsystems" / nqn
    link.symlink_to(subsystem)
    stack.callback(link.unlink)


def connect(stack: ExitStack, nqn: str, port: int) -> str:
    """Returns the disk, with every block written, since brd allocates its pages only then."""
    run("modprobe", "nvme-rdma")
    run("nvme", "connect", "-t", "rdma", "-a", os.environ["RXE_IP4"], "-s", str(port), "-n", nqn,
        "--queue-size=64", f"--keep-alive-tmo={TIME_LIMIT}")
    stack.callback(run, "nvme", "disconnect", "-n", nqn)
    deadline = time.monotonic() + TIME_LIMIT
    while time.monotonic() < deadline:
        for name in Path("/sys/block").glob("nvme*/device/subsysnqn"):
            disk = f"/dev/{name.parts[3]}"
            if name.read_text().strip() == nqn and os.path.exists(disk):
                run("dd", "if=/dev/zero", f"of={disk}", "bs=1M", f"count={MEBIBYTES}",
                    "oflag=direct", "status=none")
                return disk
        time.sleep(0.1)
    raise OSError(f"{nqn} has no disk")


def trace(file: str, command: str) -> None:
    """Truncating one of these files would clear it, and they cannot seek to their end."""
    descriptor = os.open(TRACING / file, os.O_WRONLY)
    try:
        os.write(descriptor, command.encode())
    finally:
        os.close(descriptor)


def target_calls(load: Callable[[], object]) -> list[float]:
    """How often the target's queues see each of KPROBES, for each command."""
    with ExitStack() as stack:
        for function, context in KPROBES.items():
            trace("kprobe_events", f"p:ibal_bench/{function} {function} context={context}:u32")
            stack.callback(trace, "kprobe_events", f"-:ibal_bench/{function}")
            trigger = f"events/ibal_bench/{function}/trigger"
            trace(trigger, "hist:keys=context if context != 0")
            stack.callback(trace, trigger, "!hist:keys=context if context != 0")
        load()
        tables = [(TRACING / "events/ibal_bench" / name / "hist").read_text() for name in KPROBES]
    return [sum(map(int, re.findall(r"hitcount: +(\d+)", table))) / COMMANDS for table in tables]


def idle_nsecs() -> int:
    idle, iowait = Path("/proc/stat").read_text().split()[4:6]
    return (int(idle) + int(iowait)) * 10**9 // os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Commands:
    """Reads or writes of 4 KiB from one process, `depth` at a time."""

    target: Target
    port: int
    direction: str
    depth: int

    @contextmanager
    def open(self, boot: Boot) -> Iterator[Sampler]:
        with ExitStack() as stack:
            nqn = f"nqn.2026-01.invalid.ibal:{self.port}"
            self.target(stack, nqn, self.port)
            process = stack.enter_context(subprocess.Popen(
                ["block_load", connect(stack, nqn, self.port), self.direction, str(self.depth)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

            def cost() -> float:
                assert process.stdin and process.stdout
                idle = idle_nsecs()
                print(COMMANDS, file=process.stdin, flush=True)
                if not (nsecs := process.stdout.readline()):
                    raise OSError("block_load failed")
                idle = idle_nsecs() - idle
                return (int(nsecs) - (idle if boot is Boot.COUNT else 0)) / COMMANDS

            # This is also the warm-up. The kprobes are gone before anything is timed.
            sends, receives, completions = target_calls(cost)
            remark = (f"{sends:.2f} send and {receives:.2f} receive doorbells, "
                      f"and {completions:.2f} completions")
            yield lambda: Sample(cost(), remark=remark)


CASES = [
    Case(f"nvme_target_4k{suffix}", {"rust": (Commands(ours, 4420, direction, depth),
                                              Commands(nvmet, 4421, direction, depth))},
         target=1.0, rounds=15)
    for suffix, direction, depth in (("", "read", 1), ("_write", "write", 1),
                                     ("_qd32", "read", 32), ("_write_qd32", "write", 32))
]
