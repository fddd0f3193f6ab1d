#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The C sample: MADs from a pool cross a UD QP through their key's lkey.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"

need_link
plan 10

# rxe's counter, or else InfiniBand's.
packets() {
	local port=/sys/class/infiniband/$LINK/ports/1
	cat "$port/hw_counters/sent_pkts" 2>/dev/null || cat "$port/counters/port_xmit_packets"
}
sent_since() { [ "$(packets)" -ge $(($1 + $2)) ]; }

require "ibal loads" load_module ibal

before=$(packets)
kernel_log_mark
require "the sample loads" load_module ibal_mad_ping device="$LINK" count=300
check_match "it verifies every MAD, and reuses the pool's first 8 elements" \
	"$LINK: 300 MADs, 76800 bytes verified, .* lkey 0x[0-9a-f]+ from a pool of 8" \
	"$(kernel_log)"
check "the device counted the packets" wait_until sent_since "$before" 300
check "it unloads" unload_module ibal_mad_ping

kernel_log_mark
check_fails "one wrong bit fails the load" "Bad message" \
	load_module ibal_mad_ping device="$LINK" count=10 corrupt=7
check_match "the damaged MAD is named" "MAD 7 arrived damaged" "$(kernel_log)"
check_fails "an unknown device fails the load" "No such device" \
	load_module ibal_mad_ping device=absent
check_fails "a count of 0 is refused" "Invalid argument" load_module ibal_mad_ping count=0
check "nothing is left in the tree" no_object 'owner=mad_ping|mad_pool|pool_key'
