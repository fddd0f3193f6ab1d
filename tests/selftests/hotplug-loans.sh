#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A device goes under a ULP that has lent its QP, however that hears of it.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"

need_own_link
plan 21

# ibal's remove comes before rdma_cm's event, so by then the queue is dead.
for way in ibal:1 ib_client:1 "$IP4:0"; do
	learn=${way%:*}
	kernel_log_mark
	require "a ULP that learns from $learn lends its QP" load_module ibal_test_lender "learn=$learn"
	check "the link is deleted" link_delete
	check_match "stop was called once, and the handles outlive the PD and QP" \
		"lent on $LINK: 0.*took back on $LINK: was_live=${way##*:} stops=1 flushed=1 enter=-19" \
		"$(kernel_log)"
	check "the device still worked in remove" logged 'using the device in remove: 0'
	check_equal "only the client is left" client "$(object_types)"
	link_add
	unload_module ibal_test_lender
done

kernel_log_mark
load_module ibal_test_lender
ip link set "$NETDEV" down
check "the client hears that the port is down" wait_until logged 'event 2 on port 1'
ip link set "$NETDEV" up
ip address replace "$IP6/64" dev "$NETDEV" nodad
check "and that it is up" wait_until logged 'event 1 on port 1'
check "and that its addresses changed" wait_until logged 'event 3 on port 1'

set_parameter ibal_test_lender stall 1
set_timeout stuck 500
spawn link_delete
deleting=$!
check "a stuck teardown names what holds it up" \
	wait_until logged 'held up by queue id=[0-9]+ owner=lender state=stopping'
check "and goes on waiting" kill -0 $deleting
set_parameter ibal_test_lender stall 0
check "and ends when stop returns" wait $deleting
unload_module ibal_test_lender
