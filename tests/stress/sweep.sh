#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The fault sweep of tests/stress/sweep: each allocation and each verb under each public
# call fails in turn. SWEEP_ONLY names some stories, with commas between.
#
# vm: --iommu --append swiotlb=force
. "${0%/*}/../selftests/lib/common.sh"

# The calls that only read a field of their argument, or check a length or a type.
GETTERS='ibal_is_live ibal_lease_is_stale ibal_mad_data ibal_mad_endpoint_qpn ibal_mad_grh
	ibal_mad_info_of ibal_mad_next ibal_mad_size ibal_mad_unchain ibal_mr_next
	Buffer::set_len Source::iov_iter MadHeader::of MadHeader::of_mut RmppHeader::of
	RmppHeader::of_mut VendorHeader::of VendorHeader::of_mut Message::set_len
	Message::extend_from_slice Storage::slice Storage::read Storage::write ibal_sa_table
	SaHeader::of SaHeader::of_mut NodeRecord::of NodeRecord::of_mut PathRecord::of
	PathRecord::of_mut'

# ib_drain_qp() warns when a verb fails.
DRAINS='ibal_conn_close ibal_conn_stop'

# override FILE VALUE: until the end of the script.
override() {
	defer put "$1" "$(<"$1")"
	put "$@"
}
put() { echo "$2" >"$1"; }

# Lets any allocation fail but the checkers' own. DMA debugging ends if it gets no radix-tree node.
aim_at_allocations() {
	local debugfs=/sys/kernel/debug cache
	for cache in /sys/kernel/slab/*; do
		[[ $cache =~ kmemleak|debug_objects|radix_tree_node ]] || put "$cache/failslab" 1 || return
	done
	override $debugfs/failslab/cache-filter Y &&
		override $debugfs/failslab/ignore-gfp-wait N &&
		override $debugfs/failslab/verbose 0 &&
		override $debugfs/fail_page_alloc/ignore-gfp-wait N &&
		override $debugfs/fail_page_alloc/ignore-gfp-highmem N &&
		override $debugfs/fail_page_alloc/min-order 0 &&
		override $debugfs/fail_page_alloc/verbose 0
}

# Those that return something.
c_calls() { sed -nE '/^void ibal_/d; s/^[a-z].*[ *](ibal_\w+)\(.*/\1/p' rust/include/rdma/*.h; }

# Those that return a Result, from their pins. The suite "compat" sees that each call has one.
rust_calls() {
	cat tests/api/compat/rust/{data_path,mad,mr,sa,verbs}.rs | tr -s '\n ' ' ' | tr '}' '\n' |
		sed -nE 's/<T as (\w+)>/\1/; s/::<[^>]*>//; s/.*function! .* (\w+::\w+) => .*-> Result\b.*/\1/p'
}

# A story can mark two calls as one, as in "Queue::send+recv".
swept_calls() { sed -nE 's/^call (\S+).*/\1/; T; s/(\w+::)(\w+)\+/\1\2\n\1/; p' "$report"; }

# left_out LISTER
left_out() {
	local calls
	[ -z "${SWEEP_ONLY:-}" ] || return 0
	calls=$("$1")
	grep -vxFf <(xargs -n1 <<<"$GETTERS $DRAINS"; swept_calls) <<<"${calls:-no call was found}" | xargs
}

cd "${0%/*}/../.." || exit
need_link
need_mock_dma
report=$SCRATCH/report
aim_at_allocations || skip_all "needs failslab and fail_page_alloc"
kernel_log_mark
# Loading the last two runs their stories.
load_module ibal_sweeper ${SWEEP_ONLY:+"only=$SWEEP_ONLY"} &&
	load_module ibal_sweep_c && load_module ibal_sweep_rust
loaded=$?
kernel_log | sed -n 's/^sweep: //p' >"$report"

plan $(($(grep -cE '^(pass|fail) ' "$report") + 4))
check_equal "the sweep runs to its end" 0 $loaded
while read -r word text; do
	case $word in
	pass | fail) "$word" "${text%%:*}" ;&
	*) diag "$word $text" ;;
	esac
done <"$report"
check_equal "DMA debugging is still on" N "$(</sys/kernel/debug/dma-api/disabled)"
check_equal "no call of the C API is left out" "" "$(left_out c_calls)"
check_equal "nor one of the Rust API" "" "$(left_out rust_calls)"
diag "$(awk '$1 == "call" { for (at = 3; at <= NF; at++) { split($at, pair, "="); sum[pair[1]] += pair[2] } }
	END { for (name in sum) print name "=" sum[name] }' "$report" | sort | xargs echo "in all:")"
