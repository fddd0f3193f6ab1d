#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Regions, shared registration and the cache on rxe, from real processes.
#
# timeout: 600
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"
# shellcheck source=tests/region/lib.sh
. "$TOP/tests/region/lib.sh"

need_rxe
plan $((COMMON_CASES + 7))
before=$(pinned_pages)
require "the test ULP loads" load_module ibal_test_regions
run_common_cases "$RXE_LINK"
run_cases cache_cases "$RXE_LINK" memory_pressure
check "the same from Rust" load_module ibal_test_regions_rust
run_cases region_cases "$RXE_LINK" large ordering unplug
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
