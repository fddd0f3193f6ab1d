#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The ported NFS client, against nfsd.
#
# kernels: debug stock
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/lib/nfs.sh"
. "$SELFTESTS/../stress/ports/lib.sh"

MODULE=ibal_port_nfs
TRACING=/sys/kernel/tracing

verify() { nfs_verify "$@"; }
load() { nfs_verify --size=8m --loops=10000; }

# xprt_count N: the transport's Nth count from the last.
xprt_count() { awk -v n="$1" '$1 == "xprt:" && $2 == "rdma" { print $(NF - n) }' /proc/self/mountstats; }
local_invalidations() { xprt_count 2; }

# traced COMMAND...: runs it, and prints the names of the client's events, on one line.
traced() {
	local status=0
	: >$TRACING/trace
	echo 'rpcrdma:*' >$TRACING/set_event
	"$@" >&2 || status=$?
	: >$TRACING/set_event
	grep -oP ' xprtrdma_\K(createmrs|(mrs?|chunk|frwr)_\w+)' $TRACING/trace | sort -u | xargs
	return $status
}

# A read with a pad, one without, a write, and a reply that is too long to be inline.
each_kind_of_chunk() {
	head -c 100001 /dev/urandom >"$SCRATCH/data"
	dd if="$SCRATCH/data" of="$NFS_MOUNT/chunks" bs=100001 oflag=direct status=none &&
		dd if="$NFS_MOUNT/chunks" bs=8k iflag=direct status=none | cmp - "$SCRATCH/data" &&
		dd if="$NFS_MOUNT/chunks" bs=100001 iflag=direct status=none | cmp - "$SCRATCH/data" &&
		mkdir "$NFS_EXPORT/many" && touch "$NFS_EXPORT"/many/{1000..1300} &&
		diff <(ls "$NFS_EXPORT/many") <(ls "$NFS_MOUNT/many")
}

small_reads() {
	fio --name=keys --filename="$NFS_MOUNT/file" --thread --direct=1 --rw=randread --bs=8k \
		--size=4m --io_size=$((8 * $1))k --alloc-size=1024 >/dev/null
}

# The I/O before this can have made the keys wrap, and the first reads regain the trust.
few_local_invalidations() {
	local before
	small_reads 1100 && before=$(local_invalidations) && small_reads 600 || return
	echo "$(($(local_invalidations) - before)) of 600 keys were invalidated locally"
	[ $(($(local_invalidations) - before)) -lt 60 ]
}

# read_fails ERRNO: while the driver maps nothing.
read_fails() {
	set_parameter ibal_test_faults map_errno "$1" &&
		! dd if="$NFS_MOUNT/chunks" of=/dev/null bs=8k count=1 iflag=direct status=none &&
		set_parameter ibal_test_faults map_errno 0
}

connect_without_mrs() {
	set_parameter ibal_test_faults starve 1 && bad_key &&
		wait_until grep -q frwr_alloc $TRACING/trace && set_parameter ibal_test_faults starve 0
}

_connected_twice() { [ "$(grep -c op_connect $TRACING/trace)" -ge 2 ]; }

# An MTU that is too small for RoCE fails rdma_resolve_route() as a device removal does, but without
# a race. It also removes the IPv6 address.
connect_without_route() {
	local mtu status=0
	mtu=$(<"/sys/class/net/$NETDEV/mtu")
	ip link set "$NETDEV" mtu 300 && bad_key && wait_until _connected_twice || status=1
	ip link set "$NETDEV" mtu "$mtu" && ip address add "$IP6/64" dev "$NETDEV" nodad && return $status
}

_frozen() { grep -qs 'percpu_rwsem_wait' /proc/[0-9]*/wchan; }

# The server sleeps on its frozen file system with the call, whose argument is in a chunk.
signal_ends_an_rpc() {
	local old status=0
	old=$(connections)
	fsfreeze -f "$NFS_EXPORT" || return
	ln -s "$(printf %04000d 0)" "$NFS_MOUNT/link" &
	wait_until _frozen && [ "$(mrs out)" != 0 ] || status=1
	kill -9 $!
	wait $! 2>/dev/null
	[[ $(mrs out) = 0 && $(connections) = "$old" ]] || status=1
	fsfreeze -u "$NFS_EXPORT"
	return $status
}

unplug() { link_delete && no_object '^ *conn ' && link_add; }

need_own_link
need_programs fio
make_backing_disk 32M && mkfs.ext4 -q -O ^has_journal "$BACKING_DISK"
plan 23
require "the server listens" nfs_serve "$BACKING_DISK"
require "the client mounts" nfs_mount
check_common --size=16m --bssplit=4995/20:200799/20:999000/60
check_equal "each kind of chunk works, and is traced" \
	"chunk_read chunk_reply chunk_wp chunk_write mr_fastreg mr_localinv mr_map mr_reminv mr_unmap" \
	"$(traced each_kind_of_chunk || echo failed)"
check_equal "a mapping without memory is traced" frwr_sgerr "$(traced read_fails 12 || echo failed)"
check_equal "and so is any other failure" frwr_maperr "$(traced read_fails 22 || echo failed)"
check "mountstats counts the first MRs" test "$(xprt_count 3)" -gt 0
check "remote invalidations are trusted while keys wrap" few_local_invalidations && diag "$OUTPUT"
check_match "a signal ends an RPC and its key, but not the connection" 'mrs_zap$' \
	"$(traced signal_ends_an_rpc || echo failed)"
require "fio is at work" start_verifying
require "an access error ends the connection under it" reconnects bad_key
require "and again" reconnects bad_key
check_match "a connection without MRs is traced, and so is the next" 'createmrs frwr_alloc .*mr_unmap$' \
	"$(traced reconnects connect_without_mrs || echo failed)"
require "a connection without a route is tried again" traced reconnects connect_without_route
require "the link is deleted under it, and comes back" reconnects unplug
check "fio finds no error" stop_verifying
check "all MRs return" all_mrs_return
check "the client unmounts" nfs_unmount
check_equal "only the module's client is left" "adapter client device" "$(object_types)"
