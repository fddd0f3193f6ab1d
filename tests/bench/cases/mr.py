# SPDX-License-Identifier: GPL-2.0
"""Fast-registration pools."""

from model import CONTROL, Case, Probe, Unit, in_both
from pool_cases import BURST, ENTRIES, against_baseline
from probes import Loop


def _two_cpus_against_one(loop: str) -> tuple[Probe, Probe]:
    return Loop(loop, (ENTRIES,), threads=2), Loop(loop, (ENTRIES,))


CASES = [
    Case("mr_get_put", against_baseline("mr_get_put"), target=0.45),
    Case("mr_burst", against_baseline("mr_burst", burst=BURST), target=0.6),
    Case("mr_get_put_2cpu", against_baseline("mr_get_put", threads=2),
         target=0.25, unit=Unit.NANOSECONDS),
    Case("mr_scaling", target=1.15, unit=Unit.NANOSECONDS, pairs={
        **in_both(lambda language: _two_cpus_against_one(f"{language}/mr_get_put")),
        CONTROL: _two_cpus_against_one("base/share_nothing"),
    }),
    Case("mr_cross_cpu", against_baseline("mr_relay", threads=2, burst=BURST),
         unit=Unit.NANOSECONDS),
    Case("mr_nearly_empty", against_baseline("mr_burst", burst=4, spare=4)),
    Case("mr_nearly_empty_2cpu", against_baseline("mr_burst", threads=2, burst=2, spare=4),
         unit=Unit.NANOSECONDS),
]
