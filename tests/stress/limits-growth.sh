#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Each pool at ten times a usual size takes no more than twelve times the memory,
# and twelve times the instructions in each step of its life.
#
# kernels: stock
# vm: --icount --append 'schedstats=enable rcutree.use_softirq=0'
# modules: bench
. "${0%/*}/../selftests/lib/common.sh"
. "${0%/*}/limits/lib.sh"

# Type, usual size, and the pages in an MR.
POOLS=('mad 10000 0' 'fast_reg 4000 32' 'mr_pool 4000 32' 'fmr 4000 32' 'kernel_cache 4000 1'
	'user_cache 4000 1')
STEPS=(create get put shrink reuse destroy)
FACTOR=12
# What a timer or some other deferred work may add to a step, and slabs to the memory.
STRAY_INSTRUCTIONS=2000000 STRAY_BYTES=$((4 << 20))

declare -A cost

# Sets $BUSY to the nanoseconds, and so the instructions, that all tasks have run. RCU callbacks
# are in a task too. The kernel's count of idle time can be off by a tick, which is too much.
read_busy() {
	local fields
	# This task's own time counts once it has slept.
	read -rt 0.001 <>"$SCRATCH/.silent"
	while read -ra fields; do
		[ "${fields[0]}" != cpu0 ] || BUSY=${fields[7]}
	done </proc/schedstat
}

# live TYPE SIZE PAGES: fills in cost[STEP SIZE] and cost[bytes SIZE].
live() {
	local name before start
	set_up "life/$1" $(($2 / 2)) "$2" "$3" "$2" || return
	# What the last pool freed by RCU must not count as a gain.
	set_parameter rcutree do_rcu_barrier 1
	before=$(free_bytes)
	for name in "${STEPS[@]}"; do
		read_busy
		start=$BUSY
		step || { echo "in step $name"; return 1; }
		read_busy
		cost[$name $2]=$((BUSY - start))
		[ "$name" != get ] || cost[bytes $2]=$((before - $(free_bytes)))
	done
	finish
	tree_is adapter
}

# is_linear SIZE STRAY NAME...
is_linear() {
	local name usual large status=0
	for name in "${@:3}"; do
		usual=${cost[$name $1]:-0} large=${cost[$name $(($1 * 10))]:-0}
		((usual > 0 && large > 0 && large <= FACTOR * usual + $2)) && continue
		echo "$name takes $usual, and then $large"
		status=1
	done
	return $status
}

need_link
plan $((3 + 4 * ${#POOLS[@]}))
require "the module loads" load_module ibal_test_limits
defer finish
kills=$(vm_events oom_kill)

for pool in "${POOLS[@]}"; do
	read -r type usual pages <<<"$pool"
	cost=()
	for size in "$usual" $((usual * 10)); do
		check "$type: $size entries are got, put, shrunk and destroyed" live "$type" "$size" "$pages"
		figures=''
		for name in bytes "${STEPS[@]}"; do
			figures+=" $name=$((${cost[$name $size]:-0} / size))"
		done
		diag "for each entry:$figures"
	done
	check "$type: the instructions grow linearly" is_linear "$usual" $STRAY_INSTRUCTIONS "${STEPS[@]}"
	check "$type: the memory grows linearly" is_linear "$usual" $STRAY_BYTES bytes
done

check "a region beyond rxe's 1 GiB is refused" run_once refuse/gigabyte
check_equal "the OOM killer did not run" "$kills" "$(vm_events oom_kill)"
