#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The request API.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
make_siw
run_kunit ibal_conn_kunit \
	ibal_conn_failures ibal_conn_requests
