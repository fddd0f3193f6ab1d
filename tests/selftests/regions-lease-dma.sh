#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The end of a cache's remote keys on the mock provider, which warns of memory that
# is unmapped under a live key, and on iWARP.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
need_mock_dma
need_siw
plan $((LEASE_CASES + 6))
before=$(pinned_pages)
check "Rust on siw" load_module ibal_test_leases siw=1
require "the test ULP loads" load_modules ibal_mock ibal_test_regions
run_lease_cases mock_iommu
run_cases lease_cases mock_iommu failed_requests
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
run_cases lease_cases mock_iommu unkillable_key unkillable_miss
