#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Threads that lease, remap and flush at random in one cache.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

need_link
plan 6
before=$(pinned_pages)
require "the test ULP loads" load_module ibal_test_regions
run_cases cache_random "$LINK" exact_model race just_enough_room
LAZY=1 run_cases cache_random "$LINK" covering_model
check_equal "no page stays pinned" "$before" "$(pinned_pages)"
