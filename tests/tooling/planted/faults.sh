#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: splats and a leak, in a script whose own results all pass.
#
# modules: planted
. "${0%/*}/../../selftests/lib/common.sh"

commit() { load_module ibal_fault fault="$1" && unload_module ibal_fault; }

# The lock order goes first, because any other splat turns lockdep off.
faults=(lock_order warning use_after_free atomic_sleep refcount dma leak)
plan ${#faults[@]}
for fault in "${faults[@]}"; do
	check "$fault" commit "$fault"
done
