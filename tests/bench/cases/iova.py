# SPDX-License-Identifier: GPL-2.0
"""The dma_iova_*() calls against dma_map_sg(), behind the IOMMU."""

from model import Case
from probes import NULL_IOMMU, Loop

CASES = [
    Case(f"dma_iova_{size}", {"c": (Loop("c/dma_iova", (pages,), device=NULL_IOMMU),
                                    Loop("base/dma_map_sg", (pages,), device=NULL_IOMMU))})
    for size, pages in (("4k", 1), ("64k", 16), ("1m", 256))
]
