#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The Rust sample ibal_mad_store: requests and responses on QP1.

# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"
# shellcheck source=tests/mad-store-lib.sh
. "$TOP/tests/mad-store-lib.sh"

is_empty() { local text; text=$(ask "$RXE_IP6" "$1") && [ -z "$text" ]; }
count() { grep -c "^ *$1 .*owner=ibal_mad_store " "$OBJECTS"; }
only_the_server() { [ "$(count mad_agent) $(count mad_pool) $(count cm_id)" = "1 1 0" ]; }
# A request's own agent has the same owner, and goes in the background.
server_received() { wait_until 30 only_the_server && counter mad_agent ibal_mad_store received; }

# A client that has waited 500 ms asks again, so a round that was held up proves nothing.
each_arrives_once() {
	local before
	before=$(server_received) && stores "$RXE_IP6" 1 4000 &&
		[ "$(server_received)" = $((before + 4)) ]
}

tree_is() { [ "$(object_types)" = "$1" ]; }

need_rxe
plan 15
require "load" load_module ibal_mad_store

check "a key starts empty" is_empty 15
check "values in one MAD, and in several" stores "$RXE_IP6" 1 216 217 1000 4000
check "the server gets each request once" wait_until 60 each_arrives_once
check "short values replace long ones, and long ones short" stores "$RXE_IP6" 3000 500 10 5 1
check_fails "the server's status for a bad key arrives" "key not available" ask "$RXE_IP6" 16
check_fails "a bad address is refused" "Invalid argument" ask nowhere 1
check_fails "a missing key is refused" "Invalid argument" ask "$RXE_IP6"
check_fails "IPv4 is refused" "Address family not supported" ask "$RXE_IP4" 1
check "requests leave nothing behind" wait_until 30 only_the_server

check "the link is deleted" rxe_delete
check "only the client is left" wait_until 30 tree_is client
require "the link comes back" rxe_add
check "the new device has a store of its own" is_empty 0
check "all unloads" unload_module ibal_mad_store ibal
