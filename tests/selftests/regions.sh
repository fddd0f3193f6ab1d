#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Regions, shared registration and the cache, from real processes.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
plan $((COMMON_CASES + 8))
before=$(pinned_pages)
require "the test ULP loads" load_module ibal_test_regions
run_common_cases "$LINK"
run_cases cache_cases "$LINK" memory_pressure
check "the same from Rust" load_module ibal_test_regions_rust
run_cases region_cases "$LINK" large ordering
check_equal "no page stays pinned" "$before" "$(pinned_pages)"

rest_needs_own_link
run_cases region_cases "$LINK" unplug
check_equal "nor does one after the unplug" "$before" "$(pinned_pages)"
