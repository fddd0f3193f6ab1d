#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Several devices at once, rxe beside siw. Debian's kernel has no siw.
#
# kernels: debug
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"

need_rxe
plan 8

# devices_of OWNER
devices_of() { sed -nE "s/^ *device .* owner=$1 .* name=//p" "$OBJECTS" | sort | xargs; }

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

spawn rxe_delete
first=$!
check "both go at once" rdma link delete siw_ibal
check "the other deletion ends too" wait $first
check "every loan and thread ends" wait_until 30 logged \
	'took back on siw_ibal: was_live=1 stops=1 flushed=1' 'ended on siw_ibal with -19'
