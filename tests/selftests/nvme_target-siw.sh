#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The sample NVMe target on iWARP, where an RDMA read needs an MR.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/nvme.sh"
. "$SELFTESTS/lib/nvme_target.sh"

need_iwarp
need_programs fio nvme nvme_host block_load
need_modules ibal_nvme_target nvme-rdma
plan 23

require "the target listens" target_serve
require "the host loads" host_load
IP4=$SIW_IP4
require "nvme-cli discovers it over IPv6, and connects" eval "IP4=$SIW_IP6 nvme_cli_connect"
check "a file is written" put_data
check_bad_hosts

require "fio verifies mixed sizes" start_verifying
check "the controller is reset under it" nvme_reset
require "fio goes on" fio_reads 48
check "it finds no error" stop_fio

rest_needs_own_siw
require "a reader is at work" start_reader
require "the link is deleted under it" siw_delete
check_fails "it gets an error" 'an I/O returned' fio_ends
siw_add
require "the host connects over a new link" nvme_connect
check "the file has survived" has_data
