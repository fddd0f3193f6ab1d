#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The sample NVMe target, with the stock host, nvme-cli, and a host that breaks the rules.
#
# kernels: stock debug
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/nvme.sh"
. "$SELFTESTS/lib/nvme_target.sh"

settings() { cat "$TARGET"/{enable,size,nqn,address,max_queues} | xargs; }

# refuses ERROR SETTING VALUE...
refuses() {
	local value
	for value in "${@:3}"; do
		! target_set "$2" "$value" 2>"$SCRATCH/error" && grep -q "$1" "$SCRATCH/error" &&
			continue
		echo "$2 '$value': $(<"$SCRATCH/error")"
		return 1
	done
}

refuses_bad_values() {
	refuses Invalid size '' -1 1.5 16M 0x10 '1 2' 99999999999999999999 17592186044416 &&
		refuses 'Cannot allocate' size 1000000000 &&
		refuses Invalid nqn '' name 'nqn.a b' $'nqn.a\tb' $'nqn.\xff' \
			"nqn.$(printf %0220d 0)" nqn.2014-08.org.nvmexpress.discovery &&
		refuses Invalid address '' localhost 1.2.3 "$IP4:0" "$IP4:65536" '[::' &&
		refuses Invalid max_queues 0 1 65536 many && refuses Invalid enable '' 2
}

# rejected REGEX ARG...: nvme-cli fails to connect, and the host's log says why.
rejected() { kernel_log_mark && ! nvme_cli connect "${@:2}" && logged "$1"; }

second_host() {
	local id=11111111-2222-4333-8444-555555555555
	"$@" -n "$NVME_NQN" --hostnqn=nqn.2014-08.org.nvmexpress:uuid:$id --hostid=$id
}

second_host_has_data() {
	local second
	second=$(grep -l 555555555555 /sys/class/nvme/*/hostid | cut -d/ -f5) || return
	nvme io-passthru "/dev/$second" --opcode=2 --namespace-id=1 --cdw10=24576 --cdw12=511 \
		--data-len=262144 --read --raw-binary | cmp - "$SCRATCH/data" &&
		echo 1 >"/sys/class/nvme/$second/delete_controller"
}

verify_largest() {
	[ "$(<"/sys/block/${NVME_DISK##*/}/queue/max_sectors_kb")" = 1024 ] &&
		nvme_verify --bssplit=1m/100 --size=1m
}

need_link
need_programs fio nvme nvme_host
need_modules ibal_nvme_target nvme-rdma
queues=$(($(getconf _NPROCESSORS_ONLN) + 1))
plan 46

require "the target loads" load_module ibal_nvme_target
require "the host loads" host_load
check "it cannot be enabled without a size" refuses Invalid enable 1
target_set size ' 16 ' && target_set nqn "$NVME_NQN" && target_set address "$IP4" &&
	target_set max_queues $queues
check "bad settings are refused" refuses_bad_values
check_equal "and change nothing" "0 16 $NVME_NQN $IP4:4420 $queues" "$(settings)"
require "it is enabled" target_set enable 1
check "a setting is then fixed" refuses busy size 8

check_match "nvme-cli discovers it" "trsvcid: +4420.*subnqn: +$NVME_NQN.traddr: +$IP4" \
	"$(nvme_cli discover)"
wait_until target_has_queues 0
check "the host names a wrong NQN" \
	rejected 'Invalid Data Parameter, subsysnqn "nqn.wrong"' -n nqn.wrong
wait_until target_has_queues 0
require "the host connects" nvme_connect reconnect_delay=1
check_equal "it has a queue for each CPU" "$queues $queues" \
	"$(<"$NVME_CONTROLLER/queue_count") $(target_queues)"
check "a file is written" put_data
check "a second host names the limit of queues" \
	second_host rejected 'Connect rejected: .*\(resource not found\)'

widen() {
	target_set enable 0 && target_set max_queues 1024 && target_set address :: &&
		target_set size 16 && target_set enable 1
}
require "the first reconnects after a change of settings" reconnects_after widen
check "the second connects too" second_host nvme_cli connect
check "and reads the first one's file" second_host_has_data
check_bad_hosts

check "fio verifies 1 MiB in one command" verify_largest
require "fio verifies mixed sizes" start_verifying
check "the controller is reset under it" nvme_reset
require "fio goes on" fio_reads 16
check "the target is disabled and enabled under it" reconnects_after target_restart
require "fio goes on again" fio_reads 48
check "it finds no error" stop_fio

require "fio is at work" start_load
check "the target is unloaded under it, and loaded again" reconnects_after target_reload
check_fails "fio ends with an I/O error" 'io_u error' fio_ends
check "the host saw that the namespace is a new one" logged 'identifiers changed for nsid 1'
nvme_disconnect
require "nvme-cli connects to what it discovers" nvme_cli_connect
check "the file is written again" put_data

rest_needs_own_link
require "fio is at work again" start_load
require "the link is deleted under it" link_delete
check_fails "fio ends with an I/O error" 'io_u error' fio_ends
check_equal "the target has let go of the device" "client listener" "$(object_types)"
require "the link is back" link_add
require "the host connects over it" nvme_connect
check "the file has survived" has_data
