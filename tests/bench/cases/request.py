# SPDX-License-Identifier: GPL-2.0
"""Whole requests on the request API, on the null provider."""

from model import Case, Probe
from probes import NULL_DIRECT, NULL_IOMMU, Loop


def _request(name: str, pages: int, target: float | None = None, ours: str = "request",
             folio: bool = False, device: str = NULL_DIRECT) -> Case:
    def probe(loop: str) -> Probe:
        return Loop(loop, (pages, int(folio)), operations=32, device=device)

    return Case(name, {"c": (probe(f"c/{ours}"), probe("base/request"))}, target)


CASES = [
    _request("request_4k", 1, 1.1),
    _request("request_4k_mapped", 1, ours="request_mapped"),
    _request("request_64k", 16, 1.03),
    _request("request_64k_mapped", 16, ours="request_mapped"),
    _request("request_1m", 256, 1.03),
    _request("request_1m_mapped", 256, ours="request_mapped"),
    _request("request_1m_folio", 256, 0.3, folio=True),
    _request("request_4k_iommu", 1, device=NULL_IOMMU),
    _request("request_1m_iommu", 256, device=NULL_IOMMU),
]
