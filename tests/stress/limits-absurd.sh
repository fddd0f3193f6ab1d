#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Absurd sizes are refused at once, and a pool with an absurd limit stops growing in
# time. The guest is small, so that sizes within every fixed cap are beyond its memory.
#
# kernels: stock
# vm: --cpus 1 --append mem=288M
# modules: bench
. "${0%/*}/../selftests/lib/common.sh"
. "${0%/*}/limits/lib.sh"

# Type, max, the pages in an MR, more gets than the memory allows, and the error of the last.
POOLS=('mad 16777216 0 400000 timed.out' 'fast_reg 16777216 512 65536 timed.out'
	'fmr 65536 512 65536 allocate.memory' 'kernel_cache 65536 512 65536 allocate.memory')
# All that a run of refusals may allocate, whether it frees that again or not: 16 MiB.
MOST_PAGES=4096

# at_once COMMAND...
at_once() {
	local before pages
	before=$(vm_events 'pgalloc_.*')
	"$@" || return
	pages=$(($(vm_events 'pgalloc_.*') - before))
	echo "$pages pages were allocated"
	((pages <= MOST_PAGES))
}

load_rust() {
	kernel_log_mark
	load_module ibal_test_limits_rust || { kernel_log; return 1; }
}

only_domain() { tree_is "adapter client device domain"; }
available() { awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo; }

need_link
plan $((10 + 2 * ${#POOLS[@]}))
require "the module loads" load_module ibal_test_limits
defer finish
kills=$(vm_events oom_kill)

check "C: each size is refused at once" at_once run_once refuse/sizes
diag "${OUTPUT##*$'\n'}"
check "C: nothing is left" wait_until only_domain
finish
check "Rust: each size is refused at once" at_once load_rust
diag "${OUTPUT##*$'\n'}"
check "Rust: nothing is left" wait_until only_domain
unload_module ibal_test_limits_rust

check "a mapping does not fault in all the memory" run_once refuse/mapping
check "nor does a region, which may have most of it if that is there" run_once refuse/absent
check "also in shared pages that its process has not touched" run_once accept/shared

for pool in "${POOLS[@]}"; do
	read -r type max pages gets error <<<"$pool"
	set_up "life/$type" 1 "$max" "$pages" "$gets" && step
	before=$(available)
	check_fails "$type: growth ends before the memory does" "$error" step
	left=$((100 * $(available) / before))
	diag "$left% of the available memory is left"
	check "$type: and about half way" test $left -ge 25 -a $left -le 75
	finish
done

check "the tree is empty" tree_is adapter
check_equal "the OOM killer did not run" "$kills" "$(vm_events oom_kill)"
