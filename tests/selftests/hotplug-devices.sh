#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Several devices at once, rxe beside siw. Debian's kernel has no siw.
. "${0%/*}/lib/common.sh"

need_own_link
need_siw
plan 10

# devices_of OWNER
devices_of() { sed -nE "s/^ *device .* owner=$1 .* name=//p" "$OBJECTS" | sort | xargs; }
siw_unlisted() { local links; links=$(rdma link) && [[ $links != *"$SIW_LINK"* ]]; }

# It is to arrive after the clients.
siw_delete
kernel_log_mark
load_module ibal_test_load
load_module ibal_test_lender
require "siw arrives beside rxe" siw_add
check "both are busy" wait_until logged "busy on $LINK" "busy on $SIW_LINK"
check_equal "each client has both" "$LINK $SIW_LINK, $LINK $SIW_LINK" \
	"$(devices_of load), $(devices_of lender)"

link_delete
check_equal "removing one leaves the other" "$SIW_LINK, $SIW_LINK" \
	"$(devices_of load), $(devices_of lender)"
check_fails "whose objects were not touched" '' logged "(ended|took back) on $SIW_LINK"
link_add

# The lender holds the first deletion open, so the two are sure to overlap. They must not
# start together: rdma can miss a link in its lookup at the instant when another goes.
kernel_log_mark
set_parameter ibal_test_lender stall 1
spawn link_delete
first=$!
check "one deletion is held open" wait_until logged "lender: remove $LINK"
spawn siw_delete
second=$!
check "the other begins meanwhile" wait_until siw_unlisted
set_parameter ibal_test_lender stall 0
check "the first ends" wait $first
check "and so does the second" wait $second
check "every loan and thread ends" wait_until logged \
	"took back on $SIW_LINK: was_live=1 stops=1 flushed=1" "ended on $SIW_LINK with -19"
