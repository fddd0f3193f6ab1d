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
		link set ibal_a down
		link set ibal_b down
		link set ibal_a master ibal_bond
		link set ibal_b master ibal_bond
		link set ibal_bond up
		link set ibal_bond type bond active_slave ibal_a
		address add $ADDRESS/24 dev ibal_bond
	END
}
delete_bond() { [ ! -e /sys/class/net/ibal_bond ] || ip link delete ibal_bond; }
# rxe's QP1 fails for good when it is to send from a GID that is gone, as the disconnect has it do.
undo_bond() { delete_bond && rdma link delete rxe_a && rdma link add rxe_a type rxe netdev ibal_a; }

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
