#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The Rust sample ibal_mad_store: requests and responses on QP1.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/mad_store.sh"

is_empty() { local text; text=$(ask "$IP6" "$1") && [ -z "$text" ]; }
count() { objects | grep -c "^ *$1 .*owner=ibal_mad_store "; }
only_the_server() { [ "$(count mad_agent) $(count mad_pool) $(count cm_id)" = "1 $((1 + other_pools)) 0" ]; }
only_the_client() { [ "$(count client) $(count mad_pool) $(objects | wc -l)" = "1 $other_pools $((1 + other_pools))" ]; }
# A request's own agent has the same owner, and goes in the background.
server_received() { wait_until only_the_server && counter mad_agent ibal_mad_store received; }

each_arrives_once() {
	local before
	before=$(server_received) && stores "$IP6" 1 4000 &&
		[ "$(server_received)" = $((before + 4)) ]
}

need_link
need_ip6
plan 15
# A request that timed out would arrive twice.
require "load" load_module ibal_mad_store timeout_ms=$((TIME_LIMIT * 1000))
# The pools for other devices are directly under the client too.
other_pools=$((${#OTHER_LINKS} ? $(count mad_pool) - 1 : 0))

check "a key starts empty" is_empty 15
check "values in one MAD, and in several" stores "$IP6" 1 216 217 1000 4000
check "the server gets each request once" each_arrives_once
check "short values replace long ones, and long ones short" stores "$IP6" 3000 500 10 5 1
check_fails "the server's status for a bad key arrives" "key not available" ask "$IP6" 16
check_fails "a bad address is refused" "Invalid argument" ask nowhere 1
check_fails "a missing key is refused" "Invalid argument" ask "$IP6"
check_fails "IPv4 is refused" "Address family not supported" ask "$IP4" 1
check "requests leave nothing behind" wait_until only_the_server

rest_needs_own_link
check "the link is deleted" link_delete
check "only the client is left" wait_until only_the_client
require "the link comes back" link_add
check "the new device has a store of its own" is_empty 0
check "all unloads" unload_module ibal_mad_store ibal
