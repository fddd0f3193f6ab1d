#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Ends each boot: no module of ours is loaded, and kmemleak finds nothing.
. "${0%/*}/../../selftests/lib/ktap.sh"

kmemleak=/sys/kernel/debug/kmemleak

# kmemleak reports an object once it is 5 seconds old and two scans saw it unchanged.
scan_finds_nothing() {
	local leaks
	sleep 5 &
	echo scan >$kmemleak && wait $! && echo scan >$kmemleak && leaks=$(<$kmemleak) || return
	head -n 200 <<<"$leaks"
	[ -z "$leaks" ]
}

if [[ $(uname -r) == *-ibal-debug ]]; then plan 3; else plan 1; fi

mapfile -t ours < <(awk '$NF ~ /^\(.*O/ { print $1 }' /proc/modules)
check_equal "the scripts unloaded their modules" "" "${ours[*]}" || rmmod "${ours[@]}"

if [[ $(uname -r) == *-ibal-debug ]]; then
	check "kmemleak finds no leak" scan_finds_nothing
	# Lockdep also stops, for good, when it runs out of room.
	check "lockdep is still on" grep -E 'debug_locks: +1' /proc/lockdep_stats
	diag "$(grep -F '[max:' /proc/lockdep_stats)"
fi
