#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# MAD agents in Rust, against each other and against a scripted peer.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
need_ip6
run_kunit "ibal_mad_agent_rust_kunit" \
	ibal_agent_exchanges ibal_agent_flow_control ibal_agent_methods ibal_agent_scripted
