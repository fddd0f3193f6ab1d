#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# An address moves to another device, and then that device goes.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/moving.sh"

set_up() {
	add_links && ip -batch - <<-END
		link set ibal_a up
		link set ibal_b up
		address add $ADDRESS/24 dev ibal_a
	END
}
shows_port() {
	local port
	port=$(kernel_log | sed -n 's/.*listening on //p')
	[[ $port != 0 ]] && objects | grep "^ *listener .* address=$ADDRESS:$port\$"
}
both_requests_came() { [ "$(rdma resource show cm_id | grep -c "src-addr $ADDRESS:7301")" = 2 ]; }

need_own_link
plan 16
require "there are two links" set_up
require "a ULP listens on the first, and connects" start_ulp rxe_a
check "debugfs shows the port that was picked" shows_port

ip address delete $ADDRESS/24 dev ibal_a
check "the client sees the GID go" wait_until logged "rxe_a has changed: Ok..Active, false"
check "the listener keeps its port meanwhile" listens_on rxe_a
ip address add $ADDRESS/24 dev ibal_b
check "the client sees the GID come" wait_until logged "rxe_b has changed: Ok..Active, true"
ip link set ibal_a down
check "and the first port go down" wait_until logged "rxe_a has changed: Ok..Down"
check_moved rxe_b

require "the ULP starts again, with a busy handler" start_ulp rxe_b busy=1
require "a request waits for that" wait_until both_requests_came
check "the device can be deleted all the same" rdma link delete rxe_b
unload_module ibal_test_moving
check "the connection says that it was" logged "old connection: .*DeviceRemoved"
check "the listener on it has ended" logged "the listener has ended"
