#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The object tree, on a copy of its private code.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

run_kunit "ibal_tree_rust_kunit" \
	ibal_jobs ibal_tree ibal_tree_random
