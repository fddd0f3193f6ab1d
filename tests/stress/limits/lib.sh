# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs the loops of ibal_test_limits, one at a time, through the benchmark's driver.

# set_up NAME [ARG]...: ends the loop before it.
set_up() {
	finish
	exec {_loop}<>/sys/kernel/debug/ibal_bench && echo "setup $LINK $*" >&"$_loop"
}

finish() {
	[ -z "${_loop:-}" ] || exec {_loop}>&-
	_loop=''
}

# step: runs the loop once.
step() { echo "run 1 1" >&"$_loop" || { dmesg --notime | tail -n 30; return 1; }; }

# run_once NAME
run_once() { set_up "$1" && step; }

# vm_events REGEX: the sum of those counters.
vm_events() { awk "/^$1 / { sum += \$2 } END { print sum }" /proc/vmstat; }
