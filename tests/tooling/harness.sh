#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Runs the planted faults of tests/tooling/planted through tests/run, which must name each.
#
# host: yes
# modules: planted
. "${0%/*}/runner/host.sh"

run() { "$TOP/tests/run" --kernel debug --from "$TOP/tests/tooling/planted" --results "$SCRATCH" "$@"; }
noticed() { check_match "$1" $'\n'"FAILED $2" "$summary"; }

plan 28
check "a sound suite passes" run sound
check_equal "the last line counts it, and the build" "2 passed, 0 failed" "${OUTPUT##*$'\n'}"
check_fails "an unknown suite is refused" "no suite 'typo'" run typo
check_fails "so is one of another kernel" "does not run on the stock" run --kernel stock faults

check_fails "planted faults fail the run" '[0-9]+ passed, [1-9][0-9]* failed$' run
report=$OUTPUT summary=${OUTPUT##*== summary}

check_equal "each kind of check can fail" 6 "$(grep -c '^FAILED host/failing: not ok' <<<"$summary")"
noticed "a missing plan" "host/unplanned: no plan"
noticed "a short plan" "host/short: planned 2 results, reported 1"
noticed "a skip" "host/skipping: skipped"
noticed "a failed clean-up" "host/untidy: exit status 1"

check_match "a sound KUnit case passes" $'\nok [0-9]+ planted.passes' "$report"
noticed "a failed KUnit case" "debug/kunit: not ok [0-9]+ planted.fails"
noticed "a skipped KUnit case" "debug/kunit: ok [0-9]+ planted.skips # SKIP"
noticed "a silent KUnit suite" "debug/kunit: not ok [0-9]+ silent reported nothing"

splat="debug/boot1: kernel splat:"
check_match "the splats' own script passes" $'\nok +debug/faults ' "$summary"
noticed "a warning" "$splat WARNING: [^"$'\n'"]*commit_warning"
noticed "a use after free" "$splat BUG: KASAN: slab-use-after-free"
noticed "a lock order" "$splat WARNING: possible circular locking"
noticed "a sleep in atomic context" "$splat BUG: sleeping function"
noticed "a reference count" "$splat refcount_t: addition on 0"
noticed "a DMA fault" "$splat [^"$'\n'"]*DMA-API: [^"$'\n'"]*sync"
noticed "lockdep turned off" "debug/boot1-leftovers: not ok 3 lockdep"

noticed "a leak" "debug/boot1-leftovers: not ok 2 kmemleak"
check_match "the leak is shown" 'unreferenced object [^ ]+ \(size 256\)' "$report"
noticed "a module left loaded" "debug/boot1-leftovers: not ok 1 the scripts unloaded"

noticed "a hang" "debug/stuck: hang"
check_match "the hung task is shown" $'\n# [^\n]*commit_hang' "$report"
noticed "a suite that never ran" "debug/unreached: no result"
