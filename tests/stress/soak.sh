#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Usage: soak.sh [SECONDS SEED OPERATIONS UNPLUGS]
#
# The soak, with its goals. By default it is just long enough to do everything.
#
# vm: --cpus 4 --iommu --append swiotlb=force
# modules: hotplug regions mock
. "${0%/*}/../selftests/lib/common.sh"

KCSAN=/sys/kernel/debug/kcsan
seconds=${1:-30} seed=${2:-1} operations=${3:-1} unplugs=${4:-1}
ulps=(ibal_soak ibal_soak_rust ibal_test_load ibal_test_regions ibal_mock)

add_link() {
	ip link add "soak$1" type dummy || return
	defer ip link delete "soak$1"
	ip -batch - <<-END && rdma link add "soak$1" type rxe netdev "soak$1"
		address add 2001:db8:5$1::1/64 dev soak$1 nodad
		link set soak$1 up
	END
}

# With no link named, ibal_test_load works on all that there are.
set_up() {
	add_link 0 && add_link 1 && link_delete &&
		LINK='' REAL_TIMEOUTS=1 load_module ibal && load_module ibal_mock &&
		load_module ibal_soak_tally "seed=$seed"
}

unload_ulps() {
	local name
	for name in "${ulps[@]}"; do
		! module_loaded "$name" || unload_module "$name" || return
	done
}

# reached NAME GOAL
reached() { awk -v name="$1" -v goal="$2" \
	'$0 ~ "^" name " +[0-9]+$" { print; met = $NF >= goal } END { exit !met }' "$SCRATCH/counts"; }

# Each of its threads logs how it ended.
load_ulp_settled() {
	local endings
	endings=$(kernel_log | grep -E 'ibal_test_load: (ended on|cannot work)') &&
		! grep -vE 'with -19, settled=true$|cannot work: -19$' <<<"$endings"
}

# An emulated CPU makes few accesses, so watch ten times as many as usual.
start_kcsan() { set_parameter kcsan skip_watch 400 && echo on >$KCSAN; }

need_link
need_siw
need_mock_dma
[ -d /sys/kernel/debug/shrinker ] || skip_all "needs CONFIG_SHRINKER_DEBUG"
plan 8
diag "seed $seed, $seconds seconds"
pinned=$(pinned_pages)
require "the links and modules are there" set_up
defer unload_ulps
mapfile -t files < <(modinfo -n "${ulps[@]}")
kernel_log_mark

[ ! -e $KCSAN ] || start_kcsan
SIW_LINK=$SIW_LINK SIW_NETDEV=$SIW_NETDEV \
	soak "$seconds" "$seed" "$operations" "$unplugs" "${files[@]}" 2>&1 |
	tee "$SCRATCH/counts" | diag
check_equal "every operation and disturbance ran, with no fault or stall" 0 $? ||
	{ kernel_log | grep 'ibal_soak: fault' | diag; exit 1; }

[ ! -e $KCSAN ] || grep -E '^(setup_watchpoints|data_races):' $KCSAN | diag
check "operations: at least $operations" reached operations "$operations"
check "unplugs under load: at least $unplugs" reached 'unplugs under load' "$unplugs"
check "the hot-plug ULP got every completion and the right bytes" load_ulp_settled
check_equal "only the adapters are left" adapter "$(object_types)"
check_equal "no page stays pinned" "$pinned" "$(pinned_pages)"
check "no handle keeps ibal loaded" unload_module ibal
