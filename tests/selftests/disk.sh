#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The C sample ibal_disk against the Rust sample ibal_disk_target, on rxe.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/disk.sh"

owns() { rdma resource show "$1" | grep -F '[ibal_disk]'; }
# The core lists the QP under rdma_cm, which made it for the ID.
owns_its_verbs() { owns pd && owns cq && owns cm_id && grep "owner=ibal_disk .*qp=lent" "$OBJECTS"; }

need_link
need_programs fio
plan 26
head -c 1M /dev/urandom >"$SCRATCH/data"

require "ibal loads" load_module ibal
check_fails "a target that is no address is refused" "Invalid argument" attach nowhere
check_fails "an absent target is reported" "Connection refused" attach "$IP4"
check_fails "an empty disk is refused" "Invalid argument" load_module ibal_disk_target mebibytes=0

require "the target loads" load_module ibal_disk_target mebibytes=8
require "the initiator connects over IPv4" attach "$IP4"
check_equal "the disk has the target's size" $((8 << 20)) "$(blockdev --getsize64 $DISK)"
check "the PD, QP and CM ID are the initiator's" owns_its_verbs
check "fio verifies mixed sizes at full depth" verified_io 4m
check_equal "the target invalidates a request's one key" "10 0" "$(local_invalidations ten_reads)"
check_equal "of 16 keys, the initiator invalidates the other 15" "34 30" \
	"$(local_invalidations scattered_io $DISK)"
check "a file is written" put_file "$SCRATCH/data"
check_equal "no MR is out, revoked or lost" "0 0 0" \
	"$(disk_counter out) $(disk_counter revoked) $(disk_counter leaked)"
require "the initiator connects again, over IPv6 if there is any" reattach "${IP6:-$IP4}"
check "the target has kept the file" holds_file "$SCRATCH/data"

require "readers are busy" start_reading
check "the target unloads under them" unload_module ibal_disk_target
check "they get EIO" readers_get_eio
check "the initiator lets go of the device" disk_has_let_go

load_module ibal_disk_target invalidate=0
require "the initiator connects to a target that does not invalidate" reattach "$IP4"
check_equal "it invalidates every key itself" "34 34" "$(local_invalidations scattered_io $DISK)"

rest_needs_own_link
require "readers are busy again" start_reading
check "the link is deleted under them" link_delete
check "they get EIO too" readers_get_eio
check_equal "no object of the device is left" "client listener" "$(object_types)"
check "all unloads" unload_module ibal_disk ibal_disk_target ibal
