#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The manual's first ULPs do what their pages say.
#
# kernels: debug stock
# modules: first_c first_rust
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"
. "$SELFTESTS/lib/first.sh"

need_link
if [ "$IP4" != 192.0.2.1 ]; then
	own_link || skip_all "the samples have the address 192.0.2.1 built in"
	ip address add 192.0.2.1/32 dev "$NETDEV"
fi

plan 7
require "ibal loads" load_module ibal
for language in C Rust; do
	module=ibal_first_${language,,}
	check_fails "$language: without a server, the load fails" "could not insert.*onnection" \
		load_module "$module"
	check "$language: rping reads the greeting" greets $language load_module "$module"
	check "$language: no object is left" tree_is adapter
done
