#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# FMRs on iWARP, and a pool's counters, shrinker and end with its device.
#
# kernels: debug

# shellcheck source=tests/lib.sh
. "$(dirname "$0")/../lib.sh"

counters() { sed -nE 's/^fmr_pool .*owner=test_fmr //p' "${OBJECTS%/*}/stats"; }
shrunk() { echo 2 >/proc/sys/vm/drop_caches && [[ $(counters) == "allocated=2 out=1 dirty=0 "* ]]; }
no_fmr_objects() { ! grep -E '^ *(fmr_pool|private_queue|queue) ' "$OBJECTS"; }

need_rxe
need_siw
plan 7
IFS=. read -r a b c d <<<"$SIW_IP4"
kernel_log_mark
require "on siw, a supplied queue gives a key that works and then dies" \
	load_module ibal_test_fmr siw_ip4=$((a << 24 | b << 16 | c << 8 | d))
check "without one, the log says why not" logged "supply a connected queue"
check_equal "the counters" \
	"allocated=5 out=1 dirty=4 hits=1 misses=5 flushes=0 maps=5 replaced=0 leaked=0" "$(counters)"
check "memory pressure flushes, and leaves the reserve" wait_until 20 shrunk
check "the link is deleted under a lease" rxe_delete
check "no object of the pool is left" no_fmr_objects
check "the lease is released afterwards" unload_module ibal_test_fmr
