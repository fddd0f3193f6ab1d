#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Callbacks that sleep hold up no other connection or client.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

has_mock_dma || skip_all "needs the mock provider"

put() { echo "$2" >"$1"; }

# Every allocation fails in a task that a case marks.
failslab=/sys/kernel/debug/failslab
if [ -d $failslab ]; then
	for setting in task-filter=Y ignore-gfp-wait=N verbose=0 times=-1 probability=100; do
		file=$failslab/${setting%=*}
		defer put "$file" "$(<"$file")"
		put "$file" "${setting#*=}"
	done
fi
run_kunit ibal_neighbours_c_kunit ibal_slow_connection ibal_slow_client
