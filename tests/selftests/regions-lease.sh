#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The end of a cache's remote keys.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
plan $((LEASE_CASES + 4))
before=$(pinned_pages)
require "the test ULP loads" load_module ibal_test_regions
run_lease_cases "$LINK"
run_cases lease_cases "$LINK" beyond_fast_registration
check "the same from Rust" load_module ibal_test_leases
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
