#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The sample NVMe target under fio, for longer, while other hosts come, break the rules and go. Also
# what it allocates.
#
# modules: ports
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/lib/nvme.sh"
. "$SELFTESTS/lib/nvme_target.sh"

ROUNDS=${ROUNDS:-3}
TRACING=/sys/kernel/tracing

# trace_large COMMAND...: lists the allocations above a page, by this shell or the kernel's threads.
trace_large() {
	local status=0 event=$TRACING/events/kmem/kmalloc
	local threads='comm ~ "kworker*" || comm ~ "ibal*"'
	: >$TRACING/trace
	echo "bytes_req > 4096 && ($threads || common_pid == $$)" >$event/filter &&
		echo 1 >$event/enable && "$@" || status=$?
	echo 0 >$event/enable
	echo 0 >$event/filter
	grep ' kmalloc: ' $TRACING/trace >"$SCRATCH/large"
	return $status
}

serve_deepest_queue() {
	target_set enable 0 && target_set size 32 && target_set size 16 && target_set enable 1 &&
		bad_host full_queue
}

resets() {
	for _ in $(seq "$ROUNDS"); do
		nvme_reset && fio_reads 16 || return
		reconnects_after target_restart && fio_reads 48 || return
	done
}

# One at a time: on a busy machine, requests that wait for each other can outlast siw's time-out.
bad_hosts() {
	local name
	for name in bad_requests bad_connects bad_capsules full_queue reset random_commands; do
		bad_host $name $((100 * ROUNDS)) || return
	done
}

reloads() {
	for _ in $(seq "$ROUNDS"); do
		start_load && reconnects_after target_reload && ! fio_ends && nvme_disconnect &&
			nvme_connect reconnect_delay=1 || return
	done
}

need_link
need_siw
plan 26
# The stock host retransmits after half a second. rxe then repeats its registrations, and fails it.
require "the host cannot time out on a busy machine" load_module ibal_test_faults patient=1
require "the target listens" target_serve
require "the host loads" host_load
check "a host that sends no Connect command is disconnected" bad_host no_connect

for IP4 in "$SIW_IP4" "$IP4"; do
	require "a new namespace serves the deepest queue" trace_large serve_deepest_queue
	check "the trace has the queue's allocations" grep -q '^ *ibal_' "$SCRATCH/large"
	# kvmalloc() tries a high order with these flags, and then does without.
	check_equal "none needs a high order" "" \
		"$(grep -vF 'gfp_flags=GFP_NOWAIT|__GFP_IO|__GFP_FS' "$SCRATCH/large")"

	require "the host connects to $IP4" nvme_connect reconnect_delay=1
	check "fio verifies random offsets" verify_sizes --rw=randwrite --blockalign=512 --size=2m
	require "fio verifies mixed sizes" start_verifying
	check "through resets and restarts" resets
	id=$(controller_id)
	check "and beside hosts that break the rules" bad_hosts
	check_equal "which cost it no reconnect" "$id" "$(fio_reads 48 && controller_id)"
	check "fio ends well" stop_fio
	check "the target is unloaded under fio" reloads
	nvme_disconnect
done
