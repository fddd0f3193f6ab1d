#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# On a RoCE VLAN, an endpoint finds the way back to a sender.
#
# kernels: stock
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"

ADDRESS=2001:db8:7::1

add_vlan() {
	load_module 8021q && ip link add link "$RXE_NETDEV" name ibal_vlan type vlan id 7 || return
	defer ip link delete ibal_vlan
	ip address add $ADDRESS/64 dev ibal_vlan nodad && ip link set ibal_vlan up
}
has_gid() { grep -qs '^2001:0db8:0007:' "/sys/class/infiniband/$RXE_LINK"/ports/1/gids/*; }

need_rxe
plan 4
require "the link's interface gets a VLAN" add_vlan
require "its address becomes a GID" wait_until 20 has_gid
kernel_log_mark
check "a MAD is answered" load_module ibal_test_vlan
check "that was on the VLAN" logged "answered at Some.$ADDRESS"
