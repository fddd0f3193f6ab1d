#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The ported NVMe host, against nvmet-rdma.
#
# kernels: debug stock
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/lib/nvme.sh"
. "$SELFTESTS/../stress/ports/lib.sh"

MODULE=ibal_port_nvme

verify() { disk_verify "$NVME_DISK" "$@"; }
load() { disk_load "$NVME_DISK"; }

need_own_link
need_programs fio
make_backing_disk 16M
# The debug kernel has no io_uring, which polled I/O needs.
polled=()
[ ! -e /proc/sys/kernel/io_uring_disabled ] || polled=(--ioengine=io_uring --hipri)
# Lockdep may report nvmet's own locks if it ends a listener. A failed RDMA makes it hang up too.
hang_up=nvme_listen
[ ! -e /proc/lockdep_stats ] || hang_up=bad_key
plan 24
require "the target listens" nvme_serve "$BACKING_DISK"
require "the host loads" nvme_load_host $MODULE
require "it connects" nvme_connect reconnect_delay=1
check_common
require "fio is at work" start_verifying
require "the controller is reset under it" reconnects nvme_reset
require "the target drops the connection under it" reconnects $hang_up
require "an access error ends it" reconnects bad_key
check "fio finds no error" stop_verifying
check "all MRs return" all_mrs_return
check_unplug

link_add && nvme_listen
require "the host connects over a new link, with a polled queue" nvme_connect nr_poll_queues=1
check "fio verifies there${polled[*]:+, with polled I/O}" verify --size=2m "${polled[@]}"
require "fio is at work there" start_verifying "${polled[@]}"
require "the controller is reset under it" reconnects nvme_reset
require "an access error ends the connection under it" reconnects bad_key
check "fio finds no error there" stop_verifying
