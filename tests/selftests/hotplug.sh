#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Devices come and go under ULPs that keep every handle, however those hear of it.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"

need_link
need_ip6
plan 38

kernel_log_mark
load_module ibal_test_forgetful
handle=$(</sys/module/ibal_test_forgetful/parameters/handle)
unload_module ibal_test_forgetful
check "a forgotten client is told of its devices going" logged "remove $LINK"
check_equal "and is closed with its module" adapter "$(object_types)"
check_fails "ibal stays loaded under the leaked handle" "in use" unload_module ibal
load_module ibal_test_forgetful "handle=$handle"
check "the handle is still valid" logged 'the leaked client is closed'
check "once it is put, ibal unloads" unload_module ibal_test_forgetful ibal

pinned=$(pinned_pages)
closures_dropped() { kernel_log | grep -c 'ibal_test_leaky: .* is dropped'; }
all_is_back() { [ "$(closures_dropped) $(pinned_pages) $(object_types)" = "9 $pinned adapter" ]; }

kernel_log_mark
require "a ULP in Rust drops one of everything with interrupts off" \
	load_module ibal_test_leaky keep=0
check "its closures, pages and hardware go while it is loaded" wait_until all_is_back
check "then it unloads" unload_module ibal_test_leaky

kernel_log_mark
require "a ULP in Rust leaks one of everything" load_module ibal_test_leaky
hoard=$(kernel_log | grep -oE 'hoard=[0-9]+')
check_equal "ibal has its closures and pages" "0 $((pinned + 2))" "$(closures_dropped) $(pinned_pages)"
check "it unloads with work in flight" unload_module ibal_test_leaky
check_equal "no closure or pin outlives it" "9 $pinned" "$(closures_dropped) $(pinned_pages)"
check_equal "nor any hardware" adapter "$(object_types)"
check "what it leaked can still be dropped" load_module ibal_test_leaky "$hoard"
check "and then nothing holds ibal" unload_module ibal_test_leaky ibal

rest_needs_own_link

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

load_module ibal_test_load
rounds=0
for _ in 1 2 3 4 5; do
	kernel_log_mark
	link_add && wait_until logged "busy on $LINK" && link_delete &&
		[ "$(object_types)" = client ] &&
		wait_until logged "ended on $LINK with -19, settled=true" &&
		rounds=$((rounds + 1))
done
check_equal "T1: each deletion under load ends, and later calls fail cleanly" 5 $rounds
kernel_log_mark
link_add
wait_until logged "busy on $LINK"
check "the ULP unloads under load" unload_module ibal_test_load
