#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The manual's first ULPs do what their pages say.

# shellcheck source=tests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=tests/rping-lib.sh
. "$TOP/tests/rping-lib.sh"
# shellcheck source=tests/first-lib.sh
. "$TOP/tests/first-lib.sh"

only_adapters() { ! grep -v '^adapter ' "$OBJECTS"; }

need_rxe
# The samples have the guest's address built in.
[ "$RXE_IP4" = 192.0.2.1 ] || ip address add 192.0.2.1/32 dev "$RXE_NETDEV"

plan 7
require "ibal loads" load_module ibal
for language in C Rust; do
	module=ibal_first_${language,,}
	check_fails "$language: without a server, the load fails" "could not insert.*onnection" \
		load_module "$module"
	check "$language: rping reads the greeting" greets $language load_module "$module"
	check "$language: no object is left" only_adapters
done
