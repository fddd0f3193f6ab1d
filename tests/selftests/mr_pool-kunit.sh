#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The drop-in for ib_mr_pool, beside the core's own.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
run_kunit "ibal_mr_pool_c_kunit" \
	ibal_mr_pool
