#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# An active-backup bond over two rxe links fails over. rdma_cm reports that only if the bond's MAC
# address changes with it. The debug kernel has no bonding.
#
# kernels: stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/moving.sh"

# add_bond FAIL_OVER_MAC
add_bond() {
	ip -batch - <<-END
		link add ibal_bond type bond mode active-backup fail_over_mac $1
		link set ibal_a master ibal_bond
		link set ibal_b master ibal_bond
		link set ibal_bond up
		link set ibal_bond type bond active_slave ibal_a
		address add $ADDRESS/24 dev ibal_bond
	END
}
delete_bond() { [ ! -e /sys/class/net/ibal_bond ] || ip link delete ibal_bond; }
# Leaving a bond sets an interface down. rxe then fails all its QPs, and QP1 never recovers.
undo_bond() {
	local side
	delete_bond || return
	for side in a b; do
		rdma link delete rxe_$side && rdma link add rxe_$side type rxe netdev ibal_$side || return
	done
}

need_own_link
need_modules bonding
plan 18
require "bonding loads" load_module bonding max_bonds=0
require "there are two links" add_links
defer delete_bond
for policy in active none; do
	require "they are bonded, with fail_over_mac=$policy" add_bond $policy
	require "a ULP listens on the bond, and connects" start_ulp rxe_a
	require "the bond fails over" ip link set ibal_bond type bond active_slave ibal_b
	check_moved rxe_b
	require "the bond is undone" undo_bond
done
