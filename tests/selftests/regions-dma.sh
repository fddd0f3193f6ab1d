#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Regions on the mock provider, where ibal pins and DMA-maps all memory itself,
# and on iWARP.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
need_mock_dma
need_siw
plan $((REGION_CASES + 8))
before=$(pinned_pages)
check "Rust on siw" load_module ibal_test_regions_rust siw=1
require "the test ULP loads" load_modules ibal_mock ibal_test_regions
run_region_cases mock_iommu
run_cases region_cases mock_iommu unknown_driver two_devices equal_lkeys
run_cases region_cases mock_bounce bounced
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
run_cases region_cases mock_iommu unkillable_keys
