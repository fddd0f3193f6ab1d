#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The kernel's own NVMe host on the drop-in for ib_mr_pool, against nvmet-rdma.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/nvme.sh"

pool_ids() { awk '$1 == "mr_pool" { print $2 }' "$STATS"; }
device_mrs() { rdma resource show mr | grep -c 'comm \[ibal_nvme_rdma\]'; }

got() { [ "$(nvme_pools gets)" -ge "$1" ]; }
busy() { [ "$(nvme_pools out)" -ge 12 ]; }

# fio must be at work before each reset, and every pool is new after it.
reset_under_io() {
	local old
	wait_until busy && old=$(pool_ids) && nvme_reset && ! pool_ids | grep -Fx "$old"
}

# outcome PID LOG: the status of a background fio.
outcome() {
	wait "$1" && return
	cat "$2"
	return 1
}

# terse FIELD: a figure of fio's. 6 and 47 are the KiB read and written, and 9 the time.
terse() { grep '^3;' "$SCRATCH/fio" | cut -d';' -f"$1"; }

need_link
need_programs fio
need_modules ibal_nvme_rdma nvmet-rdma
! module_loaded nvme_rdma || skip_all "nvme_rdma is loaded, and has the transport"
plan 19
require "the target listens" nvme_serve_memory
require "the host loads" nvme_load_host ibal_nvme_rdma
require "it connects" nvme_connect

queues=$(<"$NVME_CONTROLLER/queue_count")
check_equal "each queue has a pool" "$queues" "$(pool_ids | wc -l)"
size=$((32 + 64 * (queues - 1)))
check_equal "each command has an MR" $size "$(nvme_pools allocated)" || exit
check_equal "the host has no MRs but those" $size "$(device_mrs)"

echo 3 >/proc/sys/vm/drop_caches
check_equal "the shrinkers leave them" $size "$(nvme_pools allocated)"

# It runs until told to stop, so that it outlasts the resets on a machine of any speed.
spawn nvme_verify --loops=10000 --trigger-file="$SCRATCH/stop" --minimal >"$SCRATCH/fio" 2>&1
fio=$!
require "the controller is reset under fio" reset_under_io
require "and again" reset_under_io
# Enough for fio to have read back what it was writing at the last reset.
require "fio goes on, with MRs from the new pools" wait_until got 200
touch "$SCRATCH/stop"
check "fio finds no error" outcome $fio "$SCRATCH/fio"
diag "fio wrote $(terse 47) KiB and verified $(terse 6), in $(terse 9) ms"
check "it verified what it wrote" test "$(terse 6)" -ge 512
check_equal "all MRs are back, and no get failed" "0 0" "$(nvme_pools out) $(nvme_pools misses)"

rest_needs_own_link

# Once the namespace has gone, a read returns no bytes, and fio would verify its old buffer.
# Between loops, fio would close the disk, and could miss the unplug.
spawn nvme_fio --rw=randrw --bsrange=4k-64k --time_based --runtime=1d >"$SCRATCH/fio" 2>&1
fio=$!
require "fio is at work again" wait_until busy
require "the link is deleted under it" link_delete
# That is EIO, or ENOSPC for a write that finds the namespace gone already.
check_fails "fio ends with an I/O error" 'io_u error' outcome $fio "$SCRATCH/fio"
check_equal "no pool is left" "" "$(objects)"

link_add && nvme_listen
require "the host connects over a new link" nvme_connect
check "fio verifies there" nvme_verify --size=512k
