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

# The KUnit cases that ask for what some drivers lack.
LAZY_POOLS=so_is_a_remote_key_in_a_pool_that_opts_in,a_lazy_key_that_cannot_be_killed_fails_the_revocation
LAZY_POOLS+=,a_pool_that_leaves_keys_open_refuses_user_memory
DEFERRAL=$LAZY_POOLS,a_local_key_is_invalidated_by_the_next_registration
OWN_ADDRESSES=the_caller_may_pick_the_address
LARGE_PAGES=

# A personality, its suites, and the cases that are left out.
ROWS=(
	"grh:$ALL:"
	"small_pages:$ALL:"
	"small_granule:$ALL:"
	"unknown:$ALL:$LARGE_PAGES"
	"erdma:$ALL:$LARGE_PAGES"
	"qedr:$ALL:$DEFERRAL"
	"hfi1:$POOLS $REQUESTS regions:$DEFERRAL,$OWN_ADDRESSES"
	"ocrdma:$POOLS regions:$OWN_ADDRESSES"
	"hns:regions:"
)

regions() {
	plan $((REGION_CASES + CACHE_CASES + LEASE_CASES + 1))
	require "the test ULP loads" load_modules ibal_mock ibal_test_regions
	run_region_cases mock_iommu
	run_cache_cases mock_iommu
	run_lease_cases mock_iommu
}

# passes SUITE: wholly, with nothing skipped. Prints what did not.
passes() {
	local status=0 script=("$SELFTESTS/$1.sh")
	[ "$1" != regions ] || script=("$0" regions)
	"${script[@]}" >"$SCRATCH/results" 2>&1 || status=$?
	grep -v '^ok [^#]*$' "$SCRATCH/results" | tail -n 600
	[ $status = 0 ] && ! grep -q '# SKIP' "$SCRATCH/results"
}

need_link
need_mock_dma
[ "${1:-}" != regions ] || { regions; exit; }
[ $# = 0 ] || mapfile -t ROWS < <(printf '%s\n' "${ROWS[@]}" | grep -E "^($1):")
plan "$(printf '%s\n' "${ROWS[@]}" | cut -d: -f2 | wc -w)"
export MOCK_PERSONALITY LEFT_OUT
for row in "${ROWS[@]}"; do
	IFS=: read -r MOCK_PERSONALITY suites LEFT_OUT <<<"$row"
	for suite in $suites; do
		check "$suite as $MOCK_PERSONALITY" passes "$suite"
	done
done
