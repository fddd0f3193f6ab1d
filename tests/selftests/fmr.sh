#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# FMRs on iWARP, and a pool's counters, shrinker and end with its device.
. "${0%/*}/lib/common.sh"

counters() { sed -nE 's/^fmr_pool .*owner=test_fmr //p' "$STATS"; }
shrunk() { echo 2 >/proc/sys/vm/drop_caches && [[ $(counters) == "allocated=2 out=1 dirty=0 "* ]]; }

need_link
need_siw
plan 7
kernel_log_mark
require "on siw, a supplied queue gives a key that works and then dies" load_module ibal_test_fmr
check "without one, the log says why not" logged "supply a connected queue"
check_equal "the counters" \
	"allocated=5 out=1 dirty=4 hits=1 misses=5 flushes=0 maps=5 replaced=0 leaked=0" "$(counters)"
check "memory pressure flushes, and leaves the reserve" wait_until shrunk
rest_needs_own_link
check "the link is deleted under a lease" link_delete
check "no object of the pool is left" no_object '^ *(fmr_pool|private_queue|queue) '
check "the lease is released afterwards" unload_module ibal_test_fmr
