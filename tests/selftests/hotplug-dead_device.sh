#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A device that fails for good, or will not destroy its QPs, holds up no teardown.
# What it may still reach is neither unmapped nor handed back.
#
# kernels: debug stock
# tags: dma
. "${0%/*}/lib/common.sh"

# Not every kernel has the names of errnos.
CANCELED="Err.(ECANCELED|Error.125)"

start() {
	set_timeout flush $NEVER_MS
	kernel_log_mark
	load_module ibal_mock "$@" && load_module ibal_test_dead_device
}
# Nothing is flushed after this, so the time-out for that has to pass.
die() { set_timeout flush 10 && set_parameter ibal_mock die 1; }
count() { kernel_log | grep -cE "$1"; }
leaks() { sed -nE 's/^adapter .* (leaked_queues=)/\1/p' "$STATS"; }

need_mock_dma
plan 29
require "ibal loads" load_module ibal

require "a ULP has receives posted" start
die
check "it hears of a fatal error, and gets its buffers back" wait_until logged \
	"mock_iommu is dead" "send ends: $CANCELED" "receive ends: $CANCELED"
check "the queue whose post was refused is gone" wait_until no_object qp=loopback
check "the ULP unloads, though nothing is flushed" unload_module ibal_test_dead_device
check_equal "nothing is leaked" "" "$(leaks)"
check "the device goes" unload_module ibal_mock

require "a device will keep its QPs" start keeps_qps=1
check "the ULP unloads" unload_module ibal_test_dead_device
check "the flush gave the buffer back" logged "receive ends: $CANCELED"
check_equal "only the QPs are counted" "leaked_queues=2 leaked_operations=0" "$(leaks)"
check "their CQs and PD stay" logged "leaks its CQ" "leaks its PD"
check "that device goes" unload_module ibal_mock

require "qedr would follow a late completion to its QP" start personality=qedr
die
check "the teardown ends all the same" wait_until no_object qp=loopback
check "its ULP unloads" unload_module ibal_test_dead_device
check_equal "the QP that did not drain is kept" "leaked_queues=1 leaked_operations=2" "$(leaks)"
check_equal "so are its buffers" 0 "$(count "ends: (Ok|Err)")"
check "qedr goes" unload_module ibal_mock

require "a device will keep its QPs, and die" start keeps_qps=1
die
check "the queue's teardown ends" wait_until no_object qp=loopback
check "that ULP unloads" unload_module ibal_test_dead_device
check_equal "the operations are counted" "leaked_queues=2 leaked_operations=6" "$(leaks)"
check "the tree is rid of the ULP" tree_is adapter
check "ibal unloads" unload_module ibal
check_match "what it leaked still has its name" 'comm \[ibal\]' "$(rdma resource show cq)"
check "the dead device goes" unload_module ibal_mock
check_equal "it could still write to every receive" 5 "$(count "could still be written")"
check_equal "no memory was handed back" 0 "$(count "ends: (Ok|Err)|a MAD arrives")"
