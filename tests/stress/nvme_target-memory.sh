#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What a queue of the sample NVMe target takes. The figures include the host's end, which is small.
# On the debug kernel, they would mostly be KASAN's.
#
# kernels: stock
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/lib/nvme.sh"
. "$SELFTESTS/lib/nvme_target.sh"

QUEUES=32

# bytes_for_a_queue: the first batch pays for what later ones share.
bytes_for_a_queue() {
	local before after
	coproc bad_host idle_queues $QUEUES
	echo >&"${COPROC[1]}" && read -ru "${COPROC[0]}" && before=$(free_bytes) &&
		echo >&"${COPROC[1]}" && read -ru "${COPROC[0]}" && after=$(free_bytes) || return
	echo end >&"${COPROC[1]}"
	wait "$!" && echo $(((before - after) / QUEUES))
}

need_link
plan 4
require "the target listens" target_serve
require "queues of depth 64 connect" bytes_for_a_queue
diag "each takes $OUTPUT bytes"
check "each takes at most 2 MiB" test "$OUTPUT" -gt $((64 * 4096)) -a "$OUTPUT" -le $((2 << 20))

check "no queue is left" wait_until target_has_queues 0
