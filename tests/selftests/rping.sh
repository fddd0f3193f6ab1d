#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ibal_rping serves rdma-core's rping through a fast-registration pool, on rxe.

# shellcheck source=tests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=tests/rping-lib.sh
. "$TOP/tests/rping-lib.sh"

no_device_objects() { ! grep -vE '^ *(client|listener) ' "$OBJECTS"; }
no_objects_of_rping() { ! grep ' owner=ibal_rping ' "$OBJECTS"; }

need_rxe
plan 19
require "load" load_module ibal_rping

check "IPv4" pings "$RXE_IP4" 64 10
check_equal "each ping takes an MR to read and one to write" 20 "$(pool_counter gets)"
check "IPv6" pings "$RXE_IP6" 64 10
check "sizes from the least to the most" pings_of_each_size "$RXE_IP4"
check "past the wrap of the 8-bit key" pings "$RXE_IP4" 64 300
check "several clients at once" pings_at_once 6 "$RXE_IP4" "$RXE_IP6"
check "connections end with their clients" wait_until 60 no_connections
check_equal "no MR is out, lost or replaced" "0 0 0" \
	"$(pool_counter out) $(pool_counter leaked) $(pool_counter discards)"

require "traffic flows" start_traffic "$RXE_IP4"
check "the link is deleted under traffic" rxe_delete
check "no object of the device is left" no_device_objects
stop_traffic
require "the link comes back" rxe_add
check "IPv4 on the new link" pings "$RXE_IP4" 65535 5
check "IPv6 on the new link" pings "$RXE_IP6" 65535 5

require "traffic flows again" start_traffic "$RXE_IP6"
check "the module unloads under traffic" unload_module ibal_rping
check "none of its objects is left" no_objects_of_rping
stop_traffic
check "ibal unloads" unload_module ibal
