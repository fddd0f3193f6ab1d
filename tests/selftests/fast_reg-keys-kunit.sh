#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Invalidations that are late, repeated or misdirected, while keys come round.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
make_siw
run_kunit "ibal_keys_c_kunit ibal_keys_rust_kunit" \
	ibal_mr_keys ibal_fast_reg_keys
