#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# MADs on InfiniBand: ibal against an unmodified OpenSM and its tools, on the mock's fabric.
#
# kernels: debug stock
# modules: subnet
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/opensm.sh"

CASES=/sys/kernel/debug/ibal_test_opensm
DEFAULT='Default=0x7fff : ALL=full ;'
PARTITIONS="$DEFAULT
shared=0x0002 : ALL=full ;
near_only=0x0003 : ${GUIDS[0]}=full ;"

# run_case NAME: prints its findings.
run_case() { local text; text=$(<"$CASES/$1") && echo "${text%Ok(())}" && [[ $text == *'Ok(())' ]]; }
services() { run_case services | grep . | sort; }

# same_rows COUNT EXPECTED ACTUAL
same_rows() { [ "$(grep -c . <<<"$2")" = "$1" ] && diff <(echo "$2") <(echo "$3"); }

perfquery_counters() {
	perfquery -C mock_ib1 -t $TOOL_MS "$1" | awk -F':[.]+' '{ value[$1] = $2 } END {
		print value["PortXmitDiscards"], value["PortRcvConstraintErrors"], value["PortXmitData"],
			value["PortRcvData"], value["PortXmitPkts"], value["PortRcvPkts"] }'
}

# counters_agree LID: reading is traffic too, so the sample's lie between two of perfquery's.
counters_agree() {
	local before ours after i
	read -ra before < <(perfquery_counters "$1")
	read -ra ours < <(subnet counters 1 | sed -n "/^lid=$1 /{s///; s/[a-z_]*=//g; p}")
	read -ra after < <(perfquery_counters "$1")
	echo "${before[*]} / ${ours[*]} / ${after[*]}"
	for i in 0 1; do ((before[i] > 0 && before[i] == ours[i] && ours[i] == after[i])) || return; done
	for i in 2 3 4 5; do ((before[i] < ours[i] && ours[i] < after[i])) || return; done
}

# survives_loss N: the Nth packet of the exchange is lost.
survives_loss() {
	set_parameter ibal_mock lose "$1" && same_rows 200 "$table" "$(services)" &&
		[ "$(</sys/module/ibal_mock/parameters/lose)" = 0 ]
}

has_retried() { (($(counter mad_agent ibal_subnet retries) > 0)); }
has_endpoint() { objects | grep -q 'mad_endpoint .*owner=ibal_test_opensm'; }
has_no_endpoint() { ! has_endpoint; }

need_programs opensm saquery perfquery ibstat ibping
need_modules ib_umad ibal_mock
plan 40
require "ib_umad loads" load_module ib_umad
require "the fabric loads" load_module ibal_mock fabric=1
require "the sample loads" load_module ibal_subnet retries=$((2 * TIME_LIMIT))
check_equal "without a subnet manager there is no SA: ENETDOWN" errno=100 "$(subnet nodes 1)"

require "OpenSM brings both ports up" opensm_start 0 4 8 -D 0x0b <<<"$PARTITIONS"
check_match "ibstat sees that" 'State: Active.*Base lid: 8.*LMC: 2.*SM lid: 4' "$(ibstat mock_ib1)"
check_match "so does the sample" 'mock_ib1 port 1: lid=8 sm_lid=4 sm_sl=2' \
	"$(</sys/kernel/debug/ibal_subnet/nodes)"
require "the partitions are there" wait_until port_has 0 pkeys/2 '0x800[23]'
require "at both ends" wait_until port_has 1 pkeys/1 0x8002
for end in 0 1; do
	check "end $end has saquery's nodes" same_rows 2 "$(saquery_nodes $end)" "$(subnet nodes $end)"
	check "and its paths" same_rows 8 "$(saquery_paths $end $((4 + 4 * end)))" "$(subnet paths $end)"
done
kernel_log_mark
check "the C API reads nodes, follows a path, and refuses bad input" load_module ibal_test_opensm_c
check "its nodes are saquery's" same_rows 2 "$(saquery_nodes 1)" \
	"$(kernel_log | sed -n 's/^ibal_test_opensm_c: //p' | sort)"

require "the test ULP loads" load_module ibal_test_opensm
check_match "an agent answers ibping" 'Pong from ibal .*3 packets transmitted, 3 received' \
	"$(ibping -C mock_ib0 -t $TOOL_MS -c 1 8; ibping -C mock_ib0 -t $TOOL_MS -f -c 3 9)"
check "an empty table and an error are told apart" run_case errors
check "a subscription brings its Report" run_case report
check "OpenSM gets the response" wait_until grep -q 'Received Report Response' "$SCRATCH/opensm.log"
check "agents keep to their partition" run_case agents
check "so do endpoints and datagram queues" run_case datagrams
check "a path's traffic class and flow label go there and back" run_case global_route

# Its log would slow the rest down.
opensm_stop
require "OpenSM restarts" opensm_start 0 4 8 <<<"$PARTITIONS"
require "200 services are registered" run_case register
table=$(saquery_services 1)
check "their table, of 176 segments, is saquery's" same_rows 200 "$table" "$(services)"
packet=(request "first segment" "first ACK" "tenth segment")
number=(1 2 3 12)
for i in "${!packet[@]}"; do
	check "it survives the loss of the ${packet[i]}" survives_loss "${number[i]}"
done
set_parameter ibal_mock repeat y
check "and every packet arriving twice" same_rows 200 "$table" "$(services)"
set_parameter ibal_mock repeat n
check "the sample has perfquery's counters" counters_agree 8

opensm_stop
wait_until has_no_endpoint
spawn run_case lost_partition >"$SCRATCH/lost"
lost=$!
spawn subnet nodes 0 >"$SCRATCH/nodes"
reader=$!
require "without OpenSM, a request stays open" eval 'wait_until has_retried && wait_until has_endpoint'
require "OpenSM starts at the other end, with new LIDs" opensm_start 1 32 64 <<<"$DEFAULT"
wait $reader
check "the request gets the new table" same_rows 2 "$(saquery_nodes 0)" "$(<"$SCRATCH/nodes")"
check "queues end with their partition" wait $lost

nodes=$(saquery_nodes 1)
# No SMP can leave a port afterwards.
set_parameter ibal_mock ib0 grh
set_parameter ibal_mock ib1 grh
check "a port that needs a GRH reaches the SA" same_rows 2 "$nodes" "$(subnet nodes 0)"
check_match "and other ports" '^lid=32 xmit.*lid=64 xmit' "$(subnet counters 0)"
unload_module ibal_test_opensm
set_parameter ibal_mock ib0 qedr
load_module ibal_test_opensm
set_parameter ibal_mock ib1 plain
check_equal "without query_ah a request gets EOPNOTSUPP" errno=95 "$(subnet nodes 0)"
check_match "but an agent serves, whatever length the driver reports" 'Pong from ibal' \
	"$(ibping -C mock_ib1 -t $TOOL_MS -c 1 32)"
opensm_stop
