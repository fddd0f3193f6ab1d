#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "make soak" refuses bad settings before it builds anything.
#
# host: yes
. "${0%/*}/runner/host.sh"
cd "$TOP" || exit

plan 9
for minutes in 0 -1 1.5 10000; do
	check_fails "MINUTES=$minutes" 'MINUTES takes a whole number' make soak "MINUTES=$minutes"
done
for seed in x -1 08 4294967296; do
	check_fails "SEED=$seed" 'SEED takes a whole number' make soak "SEED=$seed"
done
check_fails KERNEL=stock 'takes KERNEL=debug or KERNEL=kcsan' make soak KERNEL=stock
