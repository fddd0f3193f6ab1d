# SPDX-License-Identifier: GPL-2.0
"""The steps of one I/O, and the memory of an MR, on the null provider."""

from model import Case, Probe, Unit
from probes import NULL_DIRECT, NULL_IOMMU, Budget, Loop, Memory

# What the NVMe host has for each queue.
_MRS, _MR_PAGES = 128, 257
_WEIGHED = 2048
_LIST_BYTES = _MR_PAGES * 32


def _path(name: str, loop: str, pages: int, target: float | None = None, base: str = "",
          device: str = NULL_DIRECT, mr_pages: int = _MR_PAGES) -> Case:
    def probe(side: str, loop: str) -> Probe:
        return Loop(f"{side}/path_{loop}", (pages, _MRS, mr_pages), device=device)

    return Case(name, {"c": (probe("c", loop), probe("base", base or loop))}, target)


def _idle_mr(loop: str, beyond: Memory | None = None) -> Memory:
    return Memory(loop, (1, _WEIGHED, _MR_PAGES), _WEIGHED, beyond, NULL_DIRECT)


CASES = [
    _path("path_4k", "list", 1, 1.3),
    _path("path_4k_mapped", "mapped", 1, 1.3),
    _path("path_64k", "list", 16, 1.2),
    _path("path_64k_mapped", "mapped", 16, 1.2),
    _path("path_1m", "list", 256, 1.2),
    _path("path_1m_mapped", "mapped", 256, 1.05),
    _path("path_1m_any_pool", "any_pool", 256, base="mapped"),
    _path("path_4k_pages", "pages", 1),
    _path("path_1m_pages", "pages", 256),
    _path("path_4k_iter", "bvecs", 1),
    _path("path_1m_iter", "bvecs", 256),
    _path("path_1m_split", "split", 256, mr_pages=64),
    _path("path_4k_iommu", "list", 1, device=NULL_IOMMU),
    _path("path_1m_iommu", "list", 256, device=NULL_IOMMU),
    Case("mr_total_bytes", {"c": (_idle_mr("c/path_mapped"), _idle_mr("base/path_mapped"))},
         target=1.05, unit=Unit.BYTES, rounds=3),
    Case("mr_list_bytes", target=1.1, unit=Unit.BYTES, rounds=3, pairs={
        "c": (_idle_mr("c/path_list", beyond=_idle_mr("c/path_mapped")), Budget(_LIST_BYTES)),
    }),
]
