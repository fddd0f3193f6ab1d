# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Drives the sample initiator ibal_disk. Source it after common.sh.

DISK=/dev/ibal_disk
_readers=()

# attach ADDRESS, reattach ADDRESS
attach() { load_module ibal_disk "target=$1"; }
reattach() { unload_module ibal_disk && attach "$1"; }

# put_file FILE, holds_file FILE: at the start of the disk, past the page cache, and with one
# request at a time.
put_file() { dd if="$1" of=$DISK bs=64k oflag=direct status=none; }
holds_file() {
	dd if=$DISK bs=48k count="$(stat -c %s "$1")B" iflag=direct status=none | cmp - "$1"
}

# verified_io SIZE: mixed sizes, deeper than the initiator's queue, with every block read back.
verified_io() {
	fio --name=verify --filename=$DISK --size="$1" --direct=1 --ioengine=libaio --iodepth=24 \
		--rw=randwrite --bsrange=512-128k --iomem_align=512 --verify=crc32c --verify_fatal=1 \
		--verify_state_save=0 --thread
}

disk_counter() { counter fast_reg_pool ibal_disk "$1"; }
_read_until_error() { while dd if=$DISK of=/dev/null bs=64k iflag=direct status=none; do :; done; }
_disk_busy() { [ "$(disk_counter gets)" -gt "$1" ]; }

# start_reading [READERS]: by default four, which go on until they get an error.
start_reading() {
	local before
	before=$(disk_counter gets)
	: >"$SCRATCH/readers"
	for _ in $(seq "${1:-4}"); do
		spawn _read_until_error 2>>"$SCRATCH/readers"
		_readers+=($!)
	done
	wait_until _disk_busy $((before + 8))
}

# readers_get_eio: waits for them.
readers_get_eio() {
	local count=${#_readers[@]}
	wait "${_readers[@]}"
	_readers=()
	cat "$SCRATCH/readers"
	# Their messages can share a line.
	[ "$(grep -o 'Input/output error' "$SCRATCH/readers" | wc -l)" = "$count" ]
}

_disk_unlent() { no_object '^ *(domain|queue|fast_reg_pool) .* owner=ibal_disk '; }
_disk_freed() { ! rdma resource show "$1" | grep -F '[ibal_disk]'; }

# disk_has_let_go: of ibal's objects and its own, though it is still loaded.
disk_has_let_go() { wait_until _disk_unlent && wait_until _disk_freed cm_id && _disk_freed pd; }

# local_invalidations COMMAND...: runs it, and prints "REGISTRATIONS LOCAL_INVALIDATIONS" of the
# initiator's pool, from the tracepoint.
local_invalidations() {
	local tracing=/sys/kernel/tracing pool status=0
	pool=$(sed -nE 's/^fast_reg_pool id=([0-9]+) owner=ibal_disk .*/\1/p' "$STATS")
	: >$tracing/trace
	echo 1 >$tracing/events/ibal/ibal_mr/enable
	"$@" || status=$?
	echo 0 >$tracing/events/ibal/ibal_mr/enable
	[ $status = 0 ] && awk -v pool="pool=$pool" '$(NF - 2) == pool { seen[$NF]++ }
		END { print seen["state=registering"] + 0, seen["state=invalidating"] + 0 }' \
		<(grep ibal_mr: $tracing/trace)
}

ten_reads() { dd if=$DISK of=/dev/null bs=16k count=10 iflag=direct status=none; }
