#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Fast-registration pools.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
make_siw
run_kunit "ibal_fast_reg_c_kunit ibal_fast_reg_rust_kunit" \
	ibal_mr_getting ibal_mr_life ibal_mr_mapping ibal_mr_shapes ibal_mr_user \
	ibal_fast_reg ibal_fast_reg_integrity ibal_fast_reg_user
