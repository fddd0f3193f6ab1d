#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The sample ibal_disk reports each refused connection as such.
#
# kernels: debug stock
# modules: disk
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/lib/disk.sh"

# refusals COUNT: tallies the errors. A refusal flushes the QP too, and the two could race.
refusals() {
	for _ in $(seq "$1"); do attach "$IP4"; done 2>&1 | sed 's/.*: //' | sort | uniq -c | xargs
}

need_link
plan 2
require "ibal loads" load_module ibal
check_equal "an absent target is reported" "30 Connection refused" "$(refusals 30)"
