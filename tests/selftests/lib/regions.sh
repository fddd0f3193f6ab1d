# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The cases of regions and the cache that hold on every provider.

# shellcheck disable=SC2034
REGION_CASES=9 CACHE_CASES=14 LEASE_CASES=8

# run_cases PROGRAM DEVICE CASE...: with $LAZY set, the programs' caches have lazy keys.
run_cases() {
	local name
	for name in "${@:3}"; do
		check "$1 $name${LAZY:+, lazy}" "$1" "$2" "$name"
	done
}

# run_region_cases DEVICE
run_region_cases() {
	run_cases region_cases "$1" kernel_memory user_memory same_pages_again bad_input \
		locked_memory_limit sharing join_while_last_leaves lookup long_term_pin
}

# run_cache_cases DEVICE
run_cache_cases() {
	run_cases cache_cases "$1" exact_matching covering kernel_ranges owners limits flushing \
		remapping forking executing locked_memory_limit crowded_lookup reclaim_meets_eviction \
		two_caches bad_pointer
}

# run_lease_cases DEVICE
run_lease_cases() {
	run_cases lease_cases "$1" released_lease last_lease_of_owner owners_have_own_keys \
		no_more_than_asked keys_never_return lazy_keys release_meets_teardown peer_invalidates
}
