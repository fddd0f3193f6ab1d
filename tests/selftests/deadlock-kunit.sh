#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Waiting calls from callbacks.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
run_kunit "ibal_deadlock_c_kunit ibal_deadlock_rust_kunit" \
	ibal_deadlock ibal_deadlock_registration ibal_rust_deadlock
