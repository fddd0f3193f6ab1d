#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# An address moves among iWARP devices, which have no event for that.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/moving.sh"

set_up() {
	add_links && ip link add ibal_c type dummy && defer ip link delete ibal_c && ip -batch - <<-END
		link set ibal_a up
		link set ibal_c up
		address add $ADDRESS/24 dev ibal_a
	END
}
move() { ip address delete $ADDRESS/24 dev "$1" && ip address add $ADDRESS/24 dev "$2"; }
add_siw_c() { rdma link add siw_c type siw netdev ibal_c && defer _remove siw_c; }

has_tcp_listener() { [ -n "$(ss -Hlt "sport = $1")" ]; }
take_tcp_port() {
	local port
	port=$(kernel_log | sed -n 's/.*listening on //p')
	spawn busybox nc -l -p "$port" </dev/null
	wait_until has_tcp_listener "$port"
}

need_own_link
need_siw
need_programs busybox ss
plan 16
require "there are links" set_up
require "a ULP listens on rxe, and connects" start_ulp rxe_a
require "the address moves to an interface without a device" move ibal_a ibal_c
require "which then gets one" add_siw_c
check "the listener follows to that" wait_until listens_on siw_c
require "the address moves on" move ibal_c "$SIW_NETDEV"
check_moved "$SIW_LINK"

require "the address moves back" move "$SIW_NETDEV" ibal_a
require "the ULP starts again" start_ulp rxe_a
require "a TCP socket takes its port" take_tcp_port
require "the address moves to siw" move ibal_a ibal_c
check "the listener ends" wait_until no_object '^ *listener '
check "and says why" logged "cannot follow its address"
