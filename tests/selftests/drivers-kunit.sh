#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The ways of real drivers, as the mock provider has them.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
need_mock_dma
make_siw
run_kunit "ibal_drivers_c_kunit ibal_drivers_rust_kunit" \
	ibal_drivers ibal_drivers_rust
