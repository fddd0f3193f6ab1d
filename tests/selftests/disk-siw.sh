#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ibal_disk on iWARP, where ibal does not rely on a remote invalidation.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/disk.sh"

need_iwarp
plan 10
head -c 1M /dev/urandom >"$SCRATCH/data"

require "the target loads" load_module ibal_disk_target mebibytes=2
require "the initiator connects over IPv4" attach "$SIW_IP4"
check_equal "scattered bytes are right, and every key is invalidated locally" "34 34" \
	"$(local_invalidations scattered_io $DISK)"
check "a file is written" put_file "$SCRATCH/data"
require "the initiator connects again, over IPv6" reattach "$SIW_IP6"
check "the target has kept the file" holds_file "$SCRATCH/data"

rest_needs_own_siw
require "readers are busy" start_reading
check "the link is deleted under them" siw_delete
check "they get EIO" readers_get_eio
check "the initiator lets go of the device" disk_has_let_go
