#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The ported SRP initiator, against ib_srpt.
#
# kernels: debug stock
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/../stress/ports/lib.sh"

MODULE=ibal_port_srp
TARGET=/sys/kernel/config/target
STORE=$TARGET/core/rd_mcp_0/ram

verify() { disk_verify "$DISK" "$@"; }
load() { disk_load "$DISK"; }

make_store() {
	# SCSI stays loaded, because bsg cannot be unloaded.
	modprobe sd_mod && load_module ib_srpt && mkdir -p $STORE $TARGET/srpt || return
	defer rmdir $STORE ${STORE%/*} $TARGET/srpt
	echo rd_pages=4096 >$STORE/control && echo 1 >$STORE/enable &&
		echo 5555 >$TARGET/srpt/discovery_auth/rdma_cm_port
}

serve() {
	local guid
	guid=$(cut -d: -f5- "/sys/class/infiniband/$LINK/ports/1/gids/0")
	GROUP=$TARGET/srpt/$guid/$guid
	mkdir -p "$GROUP"/{lun,"acls/$IP4"}/lun_0 || return
	defer unserve
	ln -s $STORE "$GROUP/lun/lun_0/ram" && ln -s "$GROUP/lun/lun_0" "$GROUP/acls/$IP4/lun_0/ram" &&
		echo 1 >"$GROUP/enable"
}

unserve() {
	[ -e "$GROUP" ] || return 0
	rm -f "$GROUP"/{"acls/$IP4",lun}/lun_0/ram &&
		rmdir "$GROUP/acls/$IP4"{/lun_0,} "$GROUP"{/lun/lun_0,} "${GROUP%/*}"
}

_find_disk() {
	DISK=$(echo /sys/class/srp_remote_ports/*/device/../target*/*/block/*)
	DISK=/dev/${DISK##*/}
	[ -b "$DISK" ]
}

# log_in PARAMETER...: with the module loaded anew.
log_in() {
	local guid
	! module_loaded $MODULE || unload_module $MODULE || return
	guid=$(</sys/module/ib_srpt/parameters/srpt_service_guid) guid=${guid#0x}
	load_module $MODULE reconnect_delay=1 fast_io_fail_tmo=$TIME_LIMIT "$@" &&
		echo "id_ext=$guid,ioc_guid=$guid,dest=$IP4:5555,max_sect=8192" \
			>"/sys/class/infiniband_srp/srp-$LINK-1/add_target" && wait_until _find_disk
}

drop_sessions() { echo 0 >"$GROUP/enable" && echo 1 >"$GROUP/enable"; }

# It takes more than one MR, and one more for the table of their descriptors.
large_command() {
	local before
	head -c 3M /dev/urandom >"$SCRATCH/data"
	echo 4096 >"/sys/block/${DISK##*/}/queue/max_sectors_kb"
	dd if="$SCRATCH/data" of="$DISK" bs=3M oflag=direct status=none || return
	before=$(mrs gets)
	dd if="$DISK" bs=3M count=1 iflag=direct status=none | cmp - "$SCRATCH/data" &&
		[ $(($(mrs gets) - before)) -ge 3 ]
}

# lost_commands COUNT REGEX: a read succeeds although it is lost so often, on the same connections.
lost_commands() {
	local old timeout=/sys/block/${DISK##*/}/device/timeout status=0
	old=$(connections)
	kernel_log_mark
	echo 2 >"$timeout" && set_parameter ibal_test_faults lose_sends "$1" &&
		dd if="$DISK" bs=8k count=1 iflag=direct status=none | cmp -n 8k - "$SCRATCH/data" || status=1
	echo $TIME_LIMIT >"$timeout"
	[ $status = 0 ] && logged "$2" && [ "$(connections)" = "$old" ] && all_mrs_return
}

need_own_link
need_programs fio
plan 22
require "the target has a RAM disk" make_store
require "it listens" serve
require "the initiator logs in without registering memory" log_in never_register=1
check "fio verifies there" verify --size=1m
require "it logs in with fast registration" log_in cmd_sg_entries=255 indirect_sg_entries=2048
check_common
check "a command with an indirect descriptor works" large_command
check "a command that times out is aborted" lost_commands 1 'SRP abort called'
check "one that does so again ends with a reset" lost_commands 2 'SRP reset_device called'
require "fio is at work" start_verifying
require "the target drops the connection under it" reconnects drop_sessions
require "an access error ends it" reconnects bad_key
check "fio finds no error" stop_verifying
check "all MRs return" all_mrs_return
check_unplug
