# SPDX-License-Identifier: GPL-2.0
"""Usage: measure.py [--profile] count|wall CASE...

Runs in the guest, and prints the samples of each case as a line of JSON. With "--profile"
first, it also prints where each side spends its time, to standard error.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

from model import Boot, Case, Sample, all_cases
from sampling import print_profile

# Counts hardly vary, but deferred work, such as what RCU frees, adds a few percent to some.
COUNT_ROUNDS = 15


def measure(case: Case, boot: Boot, profile: bool) -> dict[str, list[list[Sample]]]:
    """Each round samples every probe once, so that a pair sees the same host load."""
    probes = list(dict.fromkeys(probe for pair in case.pairs.values() for probe in pair))
    samples: list[list[Sample]] = [[] for _ in probes]
    with ExitStack() as stack:
        samplers = [stack.enter_context(probe.open(boot)) for probe in probes]
        order = list(zip(samplers, samples))
        for _ in range(min(case.rounds, COUNT_ROUNDS) if boot is Boot.COUNT else case.rounds):
            for sampler, taken in order:
                taken.append(sampler())
            order.reverse()
        for probe, sampler in zip(probes, samplers) if profile else ():
            print_profile(probe, sampler, boot)
    return {name: [samples[probes.index(probe)] for probe in pair]
            for name, pair in case.pairs.items()}


def main() -> int:
    profile = sys.argv[1] == "--profile"
    boot, names = Boot(sys.argv[1 + profile]), sys.argv[2 + profile:]
    cases = {case.name: case for case in all_cases()}
    subprocess.run(["modprobe", "-a", "ibal_bench_rust", "ibal_null"], check=True)
    os.sched_setaffinity(0, {0})
    status = 0
    for name in names:
        print(f"  {name}", file=sys.stderr, flush=True)
        try:
            pairs = measure(cases[name], boot, profile)
            print(json.dumps({"case": name, "pairs": pairs}), flush=True)
        except OSError as error:
            print(f"error: {name}: {error}", file=sys.stderr)
            status = 1
    subprocess.run(["rmmod", "ibal_bench_rust", "ibal_bench", "ibal_null"], check=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
