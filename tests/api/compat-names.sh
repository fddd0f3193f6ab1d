#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The consumers in tests/api/compat load, and so find every symbol. The names in debugfs, of the
# tracepoints and of the module parameters are those in tests/api/compat/names.
#
# kernels: debug stock
# modules: mr_pool disk mad_ping mad_store subnet
. "${0%/*}/../selftests/lib/common.sh"

# words FILE: "FILE TYPE KEY" for each key=value.
words() {
	awk -v file="${1##*/}" '{ for (i = 2; i <= NF; i++) { sub(/=.*/, "", $i); print file, $1, $i } }' "$1"
}

names() {
	local file event module
	for file in "${OBJECTS%/*}"/*; do
		echo "debugfs ibal ${file##*/}"
	done
	words "$OBJECTS"
	words "$STATS"
	for event in /sys/kernel/tracing/events/ibal/*/; do
		sed -nE "/common_/d; s/.*field:.* (\w+);.offset.*/event $(basename "$event") \1/p" "$event/format"
	done
	for module in ibal ibal_disk ibal_disk_target ibal_mad_ping ibal_mad_store ibal_subnet; do
		modinfo -p "$module" | sed -E "s/^(\w+):.*/parameter $module \1/"
	done
}

pinned() { awk '/^[a-z]/ { for (i = 3; i <= NF; i++) print $1, $2, $i }' "${0%/*}/compat/names"; }

need_link
plan 7
IFS=. read -r a b c d <<<"$IP4"
check "the consumer in C loads" load_module ibal_compat_c
check "the consumer in Rust loads" load_module ibal_compat_rust ip4=$((a << 24 | b << 16 | c << 8 | d))
check "so does a ULP with the drop-in" load_module ibal_test_mr_pools address="$IP4"
connect_disk() { load_module ibal_disk_target mebibytes=1 && load_module ibal_disk target="$IP4"; }
check "and one with a connection" connect_disk
names | sort -u >"$SCRATCH/found"
pinned | sort -u >"$SCRATCH/pinned"
check_equal "no name is gone" '' "$(comm -13 "$SCRATCH/found" "$SCRATCH/pinned")"
check_equal "every name is pinned" '' "$(comm -23 "$SCRATCH/found" "$SCRATCH/pinned")"
check "they unload" unload_module ibal_compat_c ibal_compat_rust ibal_test_mr_pools
