#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A link flap kills the QP that registers for FMRs, regions and the cache. None of them notices.
. "${0%/*}/lib/common.sh"

# A link of its own, so that other tests keep their addresses.
GIDS=/sys/class/infiniband/rxe_flap/ports/1/gids
has_gid() { grep -qs ':ffff:c000:0201$' "$GIDS"/?; }

add_link() {
	ip link add ibal_flap type dummy || return
	defer ip link delete ibal_flap
	echo 1 >/proc/sys/net/ipv6/conf/ibal_flap/disable_ipv6
	ip address add 192.0.2.1/24 dev ibal_flap && ip link set ibal_flap up &&
		rdma link add rxe_flap type rxe netdev ibal_flap || return
	defer rdma link delete rxe_flap
	wait_until has_gid
}
flap() { ip link set ibal_flap down && ip link set ibal_flap up && wait_until has_gid; }

need_own_link
plan 8
require "a link is added" add_link
kernel_log_mark
require "a ULP registers in every way" load_module ibal_test_flap
require "the link goes down and up" flap
require "the ULP registers again" unload_module ibal_test_flap
check "an FMR maps" logged " map: Ok"
check "an FMR unmaps" logged " unmap: Ok"
check "a kernel region is made" logged " region: Ok"
check "a cache miss is served" logged " lease: Ok"
