#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Regions and shared registration, from real processes.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
plan $((REGION_CASES + 7))
before=$(pinned_pages)
require "the test ULP loads" load_module ibal_test_regions
run_region_cases "$LINK"
check "the same from Rust" load_module ibal_test_regions_rust
run_cases region_cases "$LINK" large ordering
check_equal "no page stays pinned" "$before" "$(pinned_pages)"

rest_needs_own_link
run_cases region_cases "$LINK" unplug
check_equal "nor does one after the unplug" "$before" "$(pinned_pages)"
