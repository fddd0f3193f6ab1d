#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Clients, domains, loans, queues, buffers and connections.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
run_kunit "ibal_verbs_c_kunit ibal_verbs_rust_kunit" \
	ibal_capi ibal_connections ibal_contexts ibal_lifecycle ibal_promises ibal_queues ibal_rust_dma
