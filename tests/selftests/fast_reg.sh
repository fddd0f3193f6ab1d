#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The KUnit suites of tests/fast_reg, on rxe, siw and the mock provider.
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
need_siw
run_kunit "ibal_mock $(modules_from tests/fast_reg)" "$TOP/tests/fast_reg"
