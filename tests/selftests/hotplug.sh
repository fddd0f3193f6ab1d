#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ULPs that unload with their clients open, or with all their handles leaked.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"

need_link
need_ip6
plan 15

kernel_log_mark
load_module ibal_test_forgetful
handle=$(</sys/module/ibal_test_forgetful/parameters/handle)
unload_module ibal_test_forgetful
check "a forgotten client is told of its devices going" logged "remove $LINK"
check_equal "and is closed with its module" adapter "$(object_types)"
check_fails "ibal stays loaded under the leaked handle" "in use" unload_module ibal
load_module ibal_test_forgetful "handle=$handle"
check "the handle is still valid" logged 'the leaked client is closed'
check "once it is put, ibal unloads" unload_module ibal_test_forgetful ibal

pinned=$(pinned_pages)
closures_dropped() { kernel_log | grep -c 'ibal_test_leaky: .* is dropped'; }
all_is_back() { [ "$(closures_dropped) $(pinned_pages) $(object_types)" = "9 $pinned adapter" ]; }

kernel_log_mark
require "a ULP in Rust drops one of everything with interrupts off" \
	load_module ibal_test_leaky keep=0
check "its closures, pages and hardware go while it is loaded" wait_until all_is_back
check "then it unloads" unload_module ibal_test_leaky

kernel_log_mark
require "a ULP in Rust leaks one of everything" load_module ibal_test_leaky
hoard=$(kernel_log | grep -oE 'hoard=[0-9]+')
check_equal "ibal has its closures and pages" "0 $((pinned + 2))" "$(closures_dropped) $(pinned_pages)"
check "it unloads with work in flight" unload_module ibal_test_leaky
check_equal "no closure or pin outlives it" "9 $pinned" "$(closures_dropped) $(pinned_pages)"
check_equal "nor any hardware" adapter "$(object_types)"
check "what it leaked can still be dropped" load_module ibal_test_leaky "$hoard"
check "and then nothing holds ibal" unload_module ibal_test_leaky ibal
