#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Regions and the cache on the mock provider, where ibal pins and DMA-maps all
# memory itself, and on iWARP.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
need_mock_dma
need_siw
plan $((COMMON_CASES + 9))
before=$(pinned_pages)
check "Rust on siw" load_module ibal_test_regions_rust siw=1
require "the test ULP loads" load_modules ibal_mock ibal_test_regions
run_common_cases mock_iommu
run_cases region_cases mock_iommu unknown_driver two_devices equal_lkeys
run_cases cache_cases mock_iommu device_refuses
run_cases region_cases mock_bounce bounced
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
run_cases region_cases mock_iommu unkillable_keys
