#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ibal_rping serves rdma-core's rping through a fast-registration pool.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"

need_link
plan 9
require "load" load_module ibal_rping

check "IPv4" pings "$IP4" 64 10
check_equal "each ping takes an MR to read and one to write" 20 "$(pool_counter gets)"
with_ip6 check "IPv6" pings "$IP6" 64 10
check "sizes from the least to the most" pings_of_each_size "$IP4"
check "past the wrap of the 8-bit key" pings "$IP4" 64 300
check "several clients at once" pings_at_once 6 "$IP4" "${IP6:-$IP4}"
check "connections end with their clients" wait_until no_connections
check_equal "no MR is out, lost or replaced" "0 0 0" \
	"$(pool_counter out) $(pool_counter leaked) $(pool_counter discards)"
