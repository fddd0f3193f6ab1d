#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The pool engine, on a copy of its private code.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

run_kunit "ibal_pool_rust_kunit" \
	ibal_pool_sharing ibal_pool_sizing ibal_pool_turns
