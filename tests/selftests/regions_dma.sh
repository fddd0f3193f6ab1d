#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Regions and the cache on the mock provider, where ibal pins and DMA-maps all
# memory itself, and on iWARP.
#
# kernels: debug
# vm: --iommu --append swiotlb=force
# timeout: 600
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"
# shellcheck source=tests/runner/kunit.sh
. "$TOP/tests/runner/kunit.sh"
# shellcheck source=tests/region/lib.sh
. "$TOP/tests/region/lib.sh"

need_rxe
need_mock_dma
need_siw
plan $((COMMON_CASES + 9))
before=$(pinned_pages)
IFS=. read -r a b c d <<<"$SIW_IP4"
check "Rust on siw" load_module ibal_test_regions_rust siw_ip4=$((a << 24 | b << 16 | c << 8 | d))
require "the test ULP loads" load_module -a ibal_mock ibal_test_regions
run_common_cases mock_iommu
run_cases region_cases mock_iommu unknown_driver two_devices equal_lkeys
run_cases cache_cases mock_iommu device_refuses
run_cases region_cases mock_bounce bounced
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
run_cases region_cases mock_iommu unkillable_keys
