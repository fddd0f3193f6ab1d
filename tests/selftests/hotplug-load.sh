#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A device comes and goes under a busy ULP that keeps every handle.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"

need_own_link
plan 2

link_delete
load_module ibal_test_load
rounds=0
for _ in 1 2 3 4 5; do
	kernel_log_mark
	link_add && wait_until logged "busy on $LINK" && link_delete &&
		[ "$(object_types)" = client ] &&
		wait_until logged "ended on $LINK with -19, settled=true" &&
		rounds=$((rounds + 1))
done
check_equal "each deletion under load ends, and later calls fail cleanly" 5 $rounds
kernel_log_mark
link_add
wait_until logged "busy on $LINK"
check "the ULP unloads under load" unload_module ibal_test_load
