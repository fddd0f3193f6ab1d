#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Several devices at once, rxe beside siw. Debian's kernel has no siw.
#
# kernels: debug
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"

STALL=/sys/module/ibal_test_lender/parameters/stall

need_rxe
plan 10

# devices_of OWNER
devices_of() { sed -nE "s/^ *device .* owner=$1 .* name=//p" "$OBJECTS" | sort | xargs; }
siw_unlisted() { local links; links=$(rdma link) && [[ $links != *siw_ibal* ]]; }

load_module siw || skip_all "needs siw"
ip link add ibal_second type dummy
defer ip link delete ibal_second
ip address add 203.0.113.1/24 dev ibal_second
ip link set ibal_second up

kernel_log_mark
load_module ibal_test_load
load_module ibal_test_lender
require "siw arrives beside rxe" rdma link add siw_ibal type siw netdev ibal_second
check "both are busy" wait_until 30 logged "busy on $RXE_LINK" 'busy on siw_ibal'
check_equal "each client has both" "$RXE_LINK siw_ibal, $RXE_LINK siw_ibal" \
	"$(devices_of load), $(devices_of lender)"

rxe_delete
check_equal "removing one leaves the other" "siw_ibal, siw_ibal" \
	"$(devices_of load), $(devices_of lender)"
check_fails "whose objects were not touched" '' logged '(ended|took back) on siw_ibal'
rxe_add

# The lender holds the first deletion open, so the two are sure to overlap. They must not
# start together: rdma can miss a link in its lookup at the instant when another goes.
kernel_log_mark
echo 1 >$STALL
spawn rxe_delete
first=$!
check "one deletion is held open" wait_until 30 logged "lender: remove $RXE_LINK"
spawn rdma link delete siw_ibal
second=$!
check "the other begins meanwhile" wait_until 30 siw_unlisted
echo 0 >$STALL
check "the first ends" wait $first
check "and so does the second" wait $second
check "every loan and thread ends" wait_until 30 logged \
	'took back on siw_ibal: was_live=1 stops=1 flushed=1' 'ended on siw_ibal with -19'
