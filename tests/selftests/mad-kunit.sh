#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# MAD pools, pool keys and endpoints.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
run_kunit "ibal_mad_c_kunit ibal_mad_rust_kunit" \
	ibal_mad ibal_mad_dma ibal_mad_rust
