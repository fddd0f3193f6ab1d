#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The registration cache, from real processes, with and without lazy keys.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
plan $((2 * CACHE_CASES + 3))
before=$(pinned_pages)
require "the test ULP loads" load_module ibal_test_regions
run_cache_cases "$LINK"
LAZY=1 run_cache_cases "$LINK"
run_cases cache_cases "$LINK" memory_pressure
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
