#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# On a RoCE VLAN, an endpoint finds the way back to a sender.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"

ADDRESS=2001:db8:7::1

add_vlan() {
	load_module 8021q && ip link add link "$NETDEV" name ibal_vlan type vlan id 7 || return
	defer ip link delete ibal_vlan
	ip address add $ADDRESS/64 dev ibal_vlan nodad && ip link set ibal_vlan up
}
has_gid() { grep -qs '^2001:0db8:0007:' "/sys/class/infiniband/$LINK"/ports/1/gids/*; }

need_own_link
need_modules 8021q
plan 4
require "the link's interface gets a VLAN" add_vlan
require "its address becomes a GID" wait_until has_gid
kernel_log_mark
check "a MAD is answered" load_module ibal_test_vlan
check "that was on the VLAN" logged "answered at Some.$ADDRESS"
