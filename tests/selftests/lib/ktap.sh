# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What a test script sources: KTAP output, the kselftest exit codes, modules,
# an rxe link, and a clean-up that runs however the script ends.
#
# tests/run reads these optional lines from a script's opening comment:
#
#   kernels: debug        where it runs (default: debug stock)
#   vm: --iommu           options for scripts/vm, which give it another boot
#   timeout: 600          seconds until it counts as hung (default: 300)

set -u -o pipefail

readonly KSFT_PASS=0 KSFT_FAIL=1 KSFT_SKIP=4

# The checkout, and a directory that goes when the script ends.
# shellcheck disable=SC2034
TOP=$(cd "${BASH_SOURCE[0]%/*}/.." && pwd -P)
SCRATCH=$(mktemp -d)

_planned='' _reported=0 _failed=0
_deferred=() _loaded=()

# Results

# plan COUNT: announces how many results follow.
plan() {
	_planned=$1
	printf 'KTAP version 1\n1..%d\n' "$1"
}

# diag [TEXT]: prints TEXT, or else standard input, as comment lines.
diag() {
	local line
	[ $# = 0 ] || { diag <<<"$*"; return; }
	while IFS= read -r line || [ -n "$line" ]; do
		printf '# %s\n' "$line"
	done
}

_result() {
	_reported=$((_reported + 1))
	printf '%s %d %s\n' "$1" "$_reported" "${2//[$'\n#']/ }"
}

# pass NAME, fail NAME: report one result.
pass() { _result ok "$1"; }
fail() { _result 'not ok' "$1"; _failed=1; return 1; }

# skip_all REASON: for a machine that lacks something. tests/run counts it as a failure.
skip_all() {
	[ -n "$_planned" ] || printf 'KTAP version 1\n1..0 '
	printf '# SKIP %s\n' "$1"
	exit $KSFT_SKIP
}

# Runs a command in this shell, and keeps what it printed in $OUTPUT.
_capture() {
	local _status=0 _file=$SCRATCH/.output.$BASHPID.$_reported
	: >"$_file"
	"$@" >>"$_file" 2>&1 || _status=$?
	OUTPUT=$(<"$_file")
	return $_status
}

# check NAME COMMAND...: passes if COMMAND succeeds, and shows its output if not.
check() {
	if _capture "${@:2}"; then
		pass "$1"
	else
		diag "status $? from: ${*:2}${OUTPUT:+$'\n'}$OUTPUT"
		fail "$1"
	fi
}

# require NAME COMMAND...: a check without which the script cannot go on.
require() { check "$@" || exit $KSFT_FAIL; }

# check_fails NAME REGEX COMMAND...: passes if COMMAND fails and its output matches.
check_fails() {
	if ! _capture "${@:3}" && [[ $OUTPUT =~ $2 ]]; then
		pass "$1"
	else
		diag "expected a failure with /$2/ from: ${*:3}${OUTPUT:+$'\n'}$OUTPUT"
		fail "$1"
	fi
}

# check_equal NAME EXPECTED ACTUAL
check_equal() {
	if [ "$2" = "$3" ]; then
		pass "$1"
	else
		diag "expected: $2"$'\n'"  actual: $3"
		fail "$1"
	fi
}

# check_match NAME REGEX TEXT
check_match() {
	if [[ $3 =~ $2 ]]; then
		pass "$1"
	else
		diag "expected /$2/ in: $3"
		fail "$1"
	fi
}

# Processes

# wait_until SECONDS COMMAND...: repeats COMMAND until it succeeds.
wait_until() {
	local _deadline=$((SECONDS + $1))
	until "${@:2}"; do
		[ $SECONDS -le $_deadline ] || { diag "not within $1 s: ${*:2}"; return 1; }
		sleep 0.1
	done
}

# defer COMMAND...: runs COMMAND at the end, newest first. Its failure fails the script.
defer() { _deferred=("${*@Q}" "${_deferred[@]}"); }

# spawn COMMAND...: starts COMMAND in the background, as $!, until the end at most.
spawn() {
	"$@" &
	defer _stop $!
}

_stop() {
	[[ $'\n'$(jobs -pr)$'\n' != *$'\n'$1$'\n'* ]] || kill -9 "$1"
	wait "$1"
	return 0
} 2>/dev/null

# Modules

_modules() {
	local name
	while read -r name _; do
		echo "$name"
	done </proc/modules
}

# module_loaded NAME
module_loaded() { [ -e "/sys/module/${1//-/_}/initstate" ]; }

# load_module NAME [PARAMETER]...: what this loads is unloaded at the end.
load_module() {
	local before name new=() status=0
	before=$'\n'$(_modules)$'\n'
	modprobe "$@" || status=$?
	for name in $(_modules); do
		[[ $before == *$'\n'$name$'\n'* ]] || new+=("$name")
	done
	_loaded=("${new[@]}" "${_loaded[@]}")
	return $status
}

# set_parameter MODULE NAME VALUE
set_parameter() { echo "$3" >"/sys/module/$1/parameters/$2"; }

# unload_module NAME...: leaves what they depend on loaded.
unload_module() { rmmod "$@"; }

# kernel_log_mark, kernel_log: the latter prints what was logged since the former.
kernel_log_mark() {
	_mark="test mark $$.$RANDOM.$SECONDS"
	echo "$_mark" >/dev/kmsg
}
kernel_log() { dmesg --notime | sed "1,/^$_mark\$/d"; }

# logged REGEX...: whether each matches a line of kernel_log.
logged() {
	local text pattern
	text=$(kernel_log)
	for pattern; do
		grep -qE -- "$pattern" <<<"$text" || return
	done
}

# Memory

# free_bytes: with the pages on the per-CPU lists, which MemFree leaves out.
free_bytes() {
	awk '/pages free/ || $1 == "count:" { pages += $NF } END { printf "%.0f\n", pages * 4096 }' \
		/proc/zoneinfo
}

# ibal's tree

# shellcheck disable=SC2034
OBJECTS=/sys/kernel/debug/ibal/objects STATS=/sys/kernel/debug/ibal/stats

# object_types: the types that are in the tree, sorted, on one line.
object_types() { awk '{ print $1 }' $OBJECTS | sort -u | xargs; }

# counter TYPE OWNER NAME: from ibal/stats, summed over the owner's objects of that type.
counter() {
	local line sum=''
	while read -r line; do
		[[ $line =~ ^$1\ .*\ owner=$2\ (.*\ )?$3=([0-9]+) ]] && sum=$((sum + BASH_REMATCH[2]))
	done <$STATS
	echo "$sum"
}

# The rxe link

# need_rxe: sets $RXE_LINK, $RXE_NETDEV, $RXE_IP4 and $RXE_IP6. It finds the link
# behind $RXE_IP4 and $RXE_IP6, or makes its own, since tests delete their link.
need_rxe() {
	[ $EUID = 0 ] || skip_all "needs root"
	if [ -n "${RXE_IP4:-}" ] && [ -n "${RXE_IP6:-}" ]; then
		_find_rxe || skip_all "no rxe link has the address $RXE_IP4"
		defer _restore_rxe
	else
		_make_rxe || skip_all "cannot make an rxe link"
	fi
	export RXE_LINK RXE_NETDEV RXE_IP4 RXE_IP6
}

_find_rxe() {
	local parent
	read -r _ RXE_NETDEV _ < <(ip -o -4 address show to "$RXE_IP4") || return
	for parent in /sys/class/infiniband/*/parent; do
		[[ -e $parent && $(<"$parent") == "$RXE_NETDEV" ]] || continue
		parent=${parent%/parent}
		RXE_LINK=${parent##*/}
		return 0
	done
	return 1
}

_make_rxe() {
	RXE_LINK=rxe_ibal RXE_NETDEV=ibal_dummy RXE_IP4=198.51.100.1 RXE_IP6=2001:db8:1::1
	modprobe -a dummy rdma_rxe rdma_ucm ib_umad &&
		ip link add "$RXE_NETDEV" type dummy || return
	defer ip link delete "$RXE_NETDEV"
	defer _remove_rxe
	ip address add "$RXE_IP4/24" dev "$RXE_NETDEV" &&
		ip address add "$RXE_IP6/64" dev "$RXE_NETDEV" nodad &&
		ip link set "$RXE_NETDEV" up && rxe_add
}

_rxe_exists() { [ -e "/sys/class/infiniband/$RXE_LINK" ]; }
_restore_rxe() { _rxe_exists || rxe_add; }
_remove_rxe() { ! _rxe_exists || rxe_delete; }

# Active, and with GIDs for both addresses, which the core adds from a workqueue.
_rxe_ready() {
	local port=/sys/class/infiniband/$RXE_LINK/ports/1 gids
	gids=$(cat "$port"/gids/? 2>/dev/null)
	[[ $(<"$port/state") == *ACTIVE && $gids == *0000:ffff:* && $gids =~ (^|$'\n')([1-9a-e]|f[cd]) ]]
}

# rxe_add: brings $RXE_LINK back, and waits until it can be used.
rxe_add() {
	rdma link add "$RXE_LINK" type rxe netdev "$RXE_NETDEV" && wait_until 30 _rxe_ready
}

# rxe_delete: returns when every client has let go of the device.
rxe_delete() { rdma link delete "$RXE_LINK"; }

# The siw link

# need_siw: makes $SIW_LINK, with the addresses $SIW_IP4 and $SIW_IP6.
need_siw() {
	[ $EUID = 0 ] || skip_all "needs root"
	export SIW_LINK=siw_ibal SIW_NETDEV=ibal_siw SIW_IP4=203.0.113.1 SIW_IP6=2001:db8:2::1
	_make_siw || skip_all "cannot make a siw link"
}

_make_siw() {
	modprobe -a dummy siw rdma_ucm && ip link add "$SIW_NETDEV" type dummy || return
	defer ip link delete "$SIW_NETDEV"
	defer _remove_siw
	ip address add "$SIW_IP4/24" dev "$SIW_NETDEV" &&
		ip address add "$SIW_IP6/64" dev "$SIW_NETDEV" nodad &&
		ip link set "$SIW_NETDEV" up && siw_add
}

_remove_siw() { [ ! -e "/sys/class/infiniband/$SIW_LINK" ] || siw_delete; }

# siw_add, siw_delete: as for rxe.
siw_add() { rdma link add "$SIW_LINK" type siw netdev "$SIW_NETDEV"; }
siw_delete() { rdma link delete "$SIW_LINK"; }

# delay_loopback: siw answers a connection request before it watches the socket, and overlooks a
# first message that arrives in between. Without a delay, the peer can be that fast.
delay_loopback() {
	tc qdisc add dev lo root netem delay 40ms || skip_all "cannot delay lo with netem"
	defer tc qdisc delete dev lo root
}

_finish() {
	local status=$? step
	for step in "${_deferred[@]}"; do
		eval "$step" || { diag "clean-up failed: $step"; _failed=1; }
	done
	for step in "${_loaded[@]}"; do
		! module_loaded "$step" || rmmod "$step" || { diag "cannot unload $step"; _failed=1; }
	done
	rm -rf "$SCRATCH"

	[ $status = $KSFT_SKIP ] && [ $_failed = 0 ] && exit $KSFT_SKIP
	[ $status = 0 ] && [ $_failed = 0 ] && [ $_reported = "$_planned" ] && exit $KSFT_PASS
	exit $KSFT_FAIL
}

trap _finish EXIT
trap '_failed=1; exit' INT TERM
