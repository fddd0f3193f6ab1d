#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The fast-registration, FMR, request and region suites again, under each personality of the mock.
# What a driver cannot do is left out here, and drivers-kunit.sh checks that it is refused.
#
# modules: fast_reg fmr conn regions
# tags: dma
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/lib/regions.sh"

POOLS='fast_reg-kunit fast_reg-keys-kunit' FMRS='fmr-kunit fmr-async-kunit' REQUESTS=conn-kunit
ALL="$POOLS $FMRS $REQUESTS regions"

# The cases that ask for what some drivers lack, or that count what those do another way.
DEFERRAL='so_is_a_remote_key_in_a_pool_that_opts_in
	a_lazy_key_that_cannot_be_killed_fails_the_revocation
	a_pool_that_leaves_keys_open_refuses_user_memory
	a_local_key_is_invalidated_by_the_next_registration'
REMOTE_INVALIDATION='only_a_fresh_invalidation_of_its_own_key_counts
	a_peer_that_invalidates_the_wrong_key_cleans_nothing
	a_stale_invalidation_leaves_the_key_to_a_local_one
	a_queue_with_traffic_needs_no_local_invalidation
	a_queue_that_reports_in_order_needs_no_local_invalidation
	no_delayed_repeated_or_misdirected_invalidation_opens_memory
	a_remote_invalidation_saves_a_local_one_except_on_iwarp
	remote_invalidations_are_trusted_again_after_the_keys_wrap
	a_reply_that_overtakes_its_send_waits_for_it'
# These fail as hns does, or leave a QP that qedr would have to leak.
OTHER_FAULTS='a_mapping_that_the_device_skips_is_an_error
	a_driver_that_maps_nothing_fails_the_mapping
	a_lost_request_holds_up_no_other_and_ends_with_the_domain lost_requests_time_out'
WHOLE_LISTS='an_integrity_mr_has_its_status_after_the_invalidation
	a_long_list_crosses_the_links_of_both_chains
	a_contiguous_range_gets_large_pages_where_the_driver_honours_them'
LARGE_PAGES='attributes_are_checked_and_can_be_read_back pages_may_be_larger_than_the_cpus'
SMALL_PAGES=the_cpus_page_is_made_of_the_devices_next_smaller_ones
OWN_ADDRESSES='the_caller_may_pick_the_address same_pages_again'
# A remote lease stays cached only if its key can be invalidated, or is lazy.
CACHED_LEASES='released_lease owners_have_own_keys keys_never_return'

# A personality, its suites, and the cases that are left out.
ROWS=(
	"grh:$ALL:"
	"small_pages:$ALL:$WHOLE_LISTS"
	"small_granule:$ALL:"
	"unknown:$ALL:$LARGE_PAGES"
	"erdma:$ALL:$LARGE_PAGES $SMALL_PAGES"
	"qedr:$ALL:$DEFERRAL $REMOTE_INVALIDATION $OTHER_FAULTS"
	"hfi1:$POOLS $REQUESTS lazy-regions:$DEFERRAL $OWN_ADDRESSES $CACHED_LEASES"
	"ocrdma:$POOLS lazy-regions:$OWN_ADDRESSES $SMALL_PAGES $CACHED_LEASES"
	"hns:lazy-regions:$CACHED_LEASES"
)

# regions LAZY: the cases of regions, the cache and leases that hold on every provider.
regions() {
	local cases program name
	cases=$(run_cases() { printf "$1 %s\n" "${@:3}"; }
		run_region_cases -; run_cache_cases -; run_lease_cases -)
	cases=$(grep -vE " (${LEFT_OUT//,/|})\$" <<<"$cases")
	plan $(($(wc -l <<<"$cases") + 1))
	require "the test ULP loads" load_modules ibal_mock ibal_test_regions
	while read -r program name; do
		if [[ $1 && $program == cache_cases ]]; then
			LAZY=1 run_cases "$program" mock_iommu "$name"
		else
			run_cases "$program" mock_iommu "$name"
		fi </dev/null
	done <<<"$cases"
}

# passes SUITE: wholly, with nothing skipped. Prints what did not.
passes() {
	local status=0 script=("$SELFTESTS/$1.sh")
	[[ $1 != *regions ]] || script=("$0" "$1")
	"${script[@]}" >"$SCRATCH/results" 2>&1 || status=$?
	grep -v '^ok [^#]*$' "$SCRATCH/results" | tail -n 60
	[ $status = 0 ] && ! grep -q '^ok .*# SKIP' "$SCRATCH/results"
}

need_link
need_mock_dma
[[ ${1:-} != *regions ]] || { regions "${1%regions}"; exit; }
# An argument chooses personalities, as a regular expression.
mapfile -t ROWS < <(printf '%s\n' "${ROWS[@]//$'\n\t'/ }" | grep -E "^(${1:-.*}):")
plan "$(printf '%s\n' "${ROWS[@]}" | cut -d: -f2 | wc -w)"
export MOCK_PERSONALITY LEFT_OUT
for row in "${ROWS[@]}"; do
	IFS=: read -r MOCK_PERSONALITY suites LEFT_OUT <<<"${row}"
	LEFT_OUT=${LEFT_OUT// /,}
	for suite in $suites; do
		check "$suite as $MOCK_PERSONALITY" passes "$suite"
	done
done
