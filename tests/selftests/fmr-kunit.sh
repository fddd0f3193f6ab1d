#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# FMRs and FMR pools.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
run_kunit "ibal_fmr_c_kunit ibal_fmr_rust_kunit" \
	ibal_fmr ibal_fmr_rust ibal_fmr_rust_unusual ibal_fmr_rust_callbacks \
	ibal_fmr_rust_flush_batches
