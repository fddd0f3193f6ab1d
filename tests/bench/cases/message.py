# SPDX-License-Identifier: GPL-2.0
"""Sends and receives of messages that stay DMA-mapped, on the null provider."""

from model import Case, Probe
from probes import NULL_DIRECT, NULL_IOMMU, Loop


def _message(name: str, loop: str, device: str, target: float | None) -> Case:
    def probe(side: str) -> Probe:
        return Loop(f"{side}/{loop}", (), operations=32, device=device)

    return Case(name, {"rust": (probe("rust"), probe("base"))}, target)


CASES = [
    _message("message", "message", NULL_DIRECT, 1.15),
    _message("message_iommu", "message", NULL_IOMMU, 1.15),
    _message("message_unpooled", "message_unpooled", NULL_DIRECT, None),
]
