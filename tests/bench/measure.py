# SPDX-License-Identifier: GPL-2.0
"""Usage: measure.py count|wall CASE...

Runs in the guest, and prints the samples of each case as a line of JSON.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

from model import Boot, Case, Sample, all_cases

# Counts hardly vary, but deferred work, such as what RCU frees, adds a few percent to some.
COUNT_ROUNDS = 15


def measure(case: Case, boot: Boot) -> dict[str, list[list[Sample]]]:
    """Each round samples every probe once, so that a pair sees the same host load."""
    probes = list(dict.fromkeys(probe for pair in case.pairs.values() for probe in pair))
    samples: list[list[Sample]] = [[] for _ in probes]
    with ExitStack() as stack:
        order = [(stack.enter_context(probe.open(boot)), taken)
                 for probe, taken in zip(probes, samples)]
        for _ in range(min(case.rounds, COUNT_ROUNDS) if boot is Boot.COUNT else case.rounds):
            for sampler, taken in order:
                taken.append(sampler())
            order.reverse()
    return {name: [samples[probes.index(probe)] for probe in pair]
            for name, pair in case.pairs.items()}


def main() -> int:
    boot = Boot(sys.argv[1])
    cases = {case.name: case for case in all_cases()}
    subprocess.run(["modprobe", "ibal_bench_rust"], check=True)
    os.sched_setaffinity(0, {0})
    status = 0
    for name in sys.argv[2:]:
        print(f"  {name}", file=sys.stderr, flush=True)
        try:
            print(json.dumps({"case": name, "pairs": measure(cases[name], boot)}), flush=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"error: {name}: {error}", file=sys.stderr)
            status = 1
    subprocess.run(["rmmod", "ibal_bench_rust", "ibal_bench"], check=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
