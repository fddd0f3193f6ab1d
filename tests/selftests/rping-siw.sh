#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ibal_rping on iWARP, where the sink of a read needs a remote key.
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"

no_siw_objects() { no_object "name=$SIW_LINK|^ *(domain|fast_reg_pool|queue|cm_id|cq) "; }

need_iwarp
plan 16
require "load" load_module ibal_rping

check "IPv4" pings "$SIW_IP4" 64 10
check_equal "each ping takes an MR to read and one to write" 20 "$(pool_counter gets)"
check "IPv6" pings "$SIW_IP6" 64 10
check "sizes from the least to the most" pings_of_each_size "$SIW_IP4"
check "several clients at once" pings_at_once 4 "$SIW_IP4" "$SIW_IP6"
check "the client, over IPv4" server_gets_pings "$SIW_IP4" 65535 5
check "the client, over IPv6" server_gets_pings "$SIW_IP6" $((PING_PAGE + 1)) 5
check "connections end with their clients" wait_until no_connections

rest_needs_own_siw
require "traffic flows" start_traffic "$SIW_IP4"
check "the link is deleted under traffic" siw_delete
check "no object of the device is left" no_siw_objects
stop_traffic
require "the link comes back" siw_add
check "pings on the new link" pings "$SIW_IP4" 65535 5

require "traffic flows again" start_traffic "$SIW_IP4"
check "the module unloads under traffic" unload_module ibal_rping
stop_traffic
