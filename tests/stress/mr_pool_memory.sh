#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A ULP has a drop-in pool for each CPU, so a pool must cost nothing for each CPU.
# Here 64 are possible: one cache line for each would use up the whole budget.
#
# kernels: stock
# vm: --cpus 64 --append maxcpus=2
# modules: mr_pool
. "${0%/*}/../selftests/lib/common.sh"

FEW=3 POOLS=4096 BUDGET=4096

need_link
plan 8
check_equal "64 CPUs are possible" 0-63 "$(</sys/devices/system/cpu/possible)"
require "a few pools work" load_module ibal_test_mr_pools address="$IP4" count=$FEW
# The module's own memory is no pool's, and the kernel takes it in blocks of 2 MiB.
before=$(free_bytes)
unload_module ibal_test_mr_pools

require "each of $POOLS lists has its own pool" \
	load_module ibal_test_mr_pools address="$IP4" count=$POOLS
each=$(((before - $(free_bytes)) / (POOLS - FEW)))
diag "a pool with one MR takes $each bytes"
check "a pool stays within $BUDGET bytes" test $each -gt 0 -a $each -le $BUDGET
check_equal "the tree has them all, under their module's name" $((POOLS + 1)) \
	"$(grep -c '^mr_pool .* owner=ibal_test_mr_pools .* type=mem_reg max_sg=1$' "$OBJECTS")"

require "the module unloads" unload_module ibal_test_mr_pools
check_equal "rdma_destroy_qp() ended the pool that was left to it" adapter "$(object_types)"
check "ibal unloads" unload_module ibal
