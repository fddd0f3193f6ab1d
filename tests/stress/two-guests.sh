#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The samples between two guests, over a link that loses packets, until one guest dies in
# mid-transfer. The link is a Unix socket between the two QEMUs, and leads nowhere else. The
# checks are in tests/stress/two_guests/survivor, which runs on the first of the chosen kernels.
#
# host: yes
# modules: rping mad_store disk
# kernels: debug stock
. "${0%/*}/../tooling/runner/host.sh"
cd "$TOP" || exit

read -ra kernels <<<"$TEST_KERNELS"

# guest ROLE KERNEL NUMBER SERVER
guest() {
	exec scripts/vm --no-build --kernel "$2" --share "$SCRATCH" --timeout "$SUITE_LIMIT" \
		--log "$TOP/build/two-guests-$1.log" \
		--qemu -netdev --qemu "stream,id=link,server=$4,addr.type=unix,addr.path=$SCRATCH/link" \
		--qemu -device --qemu "virtio-net-pci,netdev=link,romfile=,mac=02:00:00:00:00:0$3" \
		-- "tests/stress/two_guests/$1" "$SCRATCH" >"$SCRATCH/$1.out" 2>&1
}

# relay FILE: reports a guest's results as ours.
relay() {
	local line
	while IFS= read -r line; do
		case $line in
		'ok '*) pass "${line#ok * }" ;;
		'not ok '*) fail "${line#not ok * }" ;;
		'KTAP version'* | 1..*) ;;
		*) diag "${line#\# }" ;;
		esac
	done <"$1"
}

spawn guest victim "${kernels[-1]}" 2 on
victim=$!
wait_until test -S "$SCRATCH/link" || { diag <"$SCRATCH/victim.out"; exit 1; }
(guest survivor "${kernels[0]}" 1 off)
status=$?
# In case the survivor did not get that far.
touch "$SCRATCH/die"
wait $victim

plan $((2 + $(grep -cE '^(not )?ok ' "$SCRATCH/survivor.out")))
relay "$SCRATCH/survivor.out"
check_equal "the survivor ran all its checks, without a splat" 0 $status
check_equal "the victim died without a splat, and only when told to" \
	"error: the guest stopped before the command ended, told" \
	"$(grep '^error: ' "$SCRATCH/victim.out"), $(<"$SCRATCH/dying")" || diag <"$SCRATCH/victim.out"
