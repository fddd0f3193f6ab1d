#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The KUnit suites of tests/dma, on the mock provider. One of its devices bounces
# every buffer and the other is behind an IOMMU, so a wrong map, sync or unmap
# shows as wrong bytes or in DMA debugging.
#
# kernels: debug
# vm: --iommu --append swiotlb=force
# timeout: 900
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"
# shellcheck source=tests/runner/kunit.sh
. "$TOP/tests/runner/kunit.sh"

need_rxe
need_mock_dma
run_kunit "ibal_mock $(modules_from tests/dma)" "$TOP/tests/dma"
