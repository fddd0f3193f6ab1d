# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Drives rdma-core's rping against ibal_rping. Source it after lib.sh.

_traffic=()

# siw misses a first message that arrives while it is still accepting, so a client
# must not preempt the kernel's workers.
_client=(chrt --idle 0 rping -c -V)

# pings ADDRESS SIZE COUNT. rping exits with 0 if the server hangs up, so the
# pings that it validated are counted too.
pings() {
	local answered
	answered=$(timeout 120 "${_client[@]}" -v -a "$1" -S "$2" -C "$3" | grep -c '^ping data: ') &&
		[ "$answered" = "$3" ] && return
	echo "$answered of $3 pings of $2 bytes to $1 were answered"
	return 1
}

# pings_of_each_size ADDRESS: rping's limits, and both sides of page boundaries.
pings_of_each_size() {
	local size
	for size in 26 4095 4096 4097 32769 65535; do
		pings "$1" "$size" 3 || return
	done
}

# pings_at_once CLIENTS ADDRESS ADDRESS
pings_at_once() {
	local addresses=("$2" "$3") clients=() client status=0
	for ((client = 0; client < $1; client++)); do
		pings "${addresses[client % 2]}" $((1000 + client * 9000)) 20 &
		clients+=($!)
	done
	for client in "${clients[@]}"; do
		wait "$client" || status=1
	done
	return $status
}

# pool_counter NAME: from ibal/stats, summed over the server's pools.
pool_counter() {
	local line sum=''
	while read -r line; do
		[[ $line =~ ^fast_reg_pool.*\ owner=ibal_rping.*\ $1=([0-9]+) ]] &&
			sum=$((sum + BASH_REMATCH[1]))
	done <"$STATS"
	echo "$sum"
}

connections() { grep -c '^ *queue .* owner=ibal_rping ' "$OBJECTS"; }
no_connections() { [ "$(connections)" = 0 ]; }

_flowing() { [[ $(connections) -ge 3 && $(pool_counter gets) -gt $1 ]]; }

# start_traffic ADDRESS: three clients that ping until stop_traffic.
start_traffic() {
	local size before
	wait_until 60 no_connections || return
	before=$(pool_counter gets)
	for size in 64 20000 65535; do
		spawn "${_client[@]}" -a "$1" -S $size >/dev/null 2>&1
		_traffic+=($!)
	done
	wait_until 60 _flowing $((before + 60))
}

stop_traffic() {
	local client
	for client in "${_traffic[@]}"; do
		_stop "$client"
	done
	_traffic=()
}
