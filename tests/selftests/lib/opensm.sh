# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# OpenSM on the mock provider's fabric, and the sample ibal_subnet. Source it after common.sh.

GUIDS=(0x02ba150000000010 0x02ba150000000020)
# The tools' waits, in milliseconds.
TOOL_MS=$((TIME_LIMIT * 1000))

# port_has END FILE VALUE: by sysfs, which like ibal sees a change a moment after the device.
port_has() { grep -qsx -- "$3" "/sys/class/infiniband/mock_ib$1/ports/1/$2"; }

# _subnet_is_up END LID0 LID1
_subnet_is_up() {
	local lids=("$2" "$3") end
	grep -qs 'SUBNET UP' "$SCRATCH/opensm.log" || return
	for end in 0 1; do
		port_has $end state '4: ACTIVE' && port_has $end lid "$(printf %#x "${lids[end]}")" &&
			port_has $end sm_lid "$(printf %#x "${lids[$1]}")" || return
	done
}

# opensm_start END LID0 LID1 [OPTION]...: on the port of that end, 0 or 1. Each port gets four LIDs
# from its own, and the partitions are those on standard input.
opensm_start() {
	cat >"$SCRATCH/partitions"
	printf '%s %#06x %#06x\n\n' "${GUIDS[0]}" "$2" $(($2 + 3)) "${GUIDS[1]}" "$3" $(($3 + 3)) \
		>"$SCRATCH/guid2lid"
	rm -f "$SCRATCH/opensm.log"
	spawn env OSM_CACHE_DIR="$SCRATCH" OSM_TMP_DIR="$SCRATCH" opensm --config /dev/null \
		--guid "${GUIDS[$1]}" --lmc 2 --sm_sl 2 --sweep 0 --timeout $TOOL_MS -d2 \
		--Pconfig "$SCRATCH/partitions" --log_file "$SCRATCH/opensm.log" "${@:4}" >/dev/null
	_opensm=$!
	wait_until _subnet_is_up "$@" || { tail "$SCRATCH/opensm.log"; return 1; }
}

opensm_stop() { kill "$_opensm" && wait "$_opensm"; }

# subnet FILE END: the sample's lines for that end, sorted.
subnet() {
	awk -v name="mock_ib$2" '/^[^ ]/ { ours = $1 == name; next } ours { print substr($0, 3) }' \
		"/sys/kernel/debug/ibal_subnet/$1" | sort
}

# sa END ARG...: saquery from that end, with a record on each line, as "NAME=VALUE<tab>...".
sa() {
	saquery -C "mock_ib$1" -t $TOOL_MS "${@:2}" |
		awk '/ dump:$/ { printf "%s", end; end = "\n" }
			sub(/\.\.+/, "=") { sub(/^\t+/, ""); printf "%s\t", $0 } END { printf "%s", end }'
}

# _fields FORMAT NAME...: prints those values of each record on standard input, sorted.
_fields() {
	local record name values
	while IFS= read -r record; do
		values=()
		for name in "${@:2}"; do
			[[ $'\t'$record =~ $'\t'$name=([^$'\t']*) ]] && values+=("${BASH_REMATCH[1]}")
		done
		# shellcheck disable=SC2059
		printf "$1\n" "${values[@]}"
	done | sort
}

# saquery_nodes END, saquery_paths END LID, saquery_services END: in the words of the sample.
saquery_nodes() {
	sa "$1" NR | sed 's/=Channel Adapter/=1/' |
		_fields 'lid=%d type=%s guid=%s "%s"' lid node_type port_guid NodeDescription
}
saquery_paths() {
	sa "$1" PR --slid "$2" | sed 's/\tmtu=0x85/\tmtu=4096/; s/\trate=0x8/\trate=0x/' |
		_fields 'slid=%d dlid=%d dgid=%s pkey=%#06x sl=%d mtu=%s rate=%d' \
			slid dlid dgid pkey sl mtu rate
}
saquery_services() { sa "$1" SR | _fields %s ServiceID; }
