# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# KTAP output, the kselftest exit codes, waits, and a clean-up that runs however the script ends.

set -u -o pipefail

readonly KSFT_PASS=0 KSFT_FAIL=1 KSFT_SKIP=4

# In seconds: the one limit of every wait, in scripts, programs and modules. Only a hang reaches it.
export TIME_LIMIT=120

# A directory that goes when the script ends.
SCRATCH=$(mktemp -d)

_planned='' _reported=0 _failed=0
_deferred=() _last=()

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
	printf '%s %d %s%s\n' "$1" "$_reported" "${2//[$'\n#']/ }" "${3:-}"
}

# pass NAME, fail NAME: report one result.
pass() { _result ok "$1"; }
fail() { _result 'not ok' "$1"; _failed=1; return 1; }

# The next three are for a machine that lacks something. tests/run counts a skip as a failure.

# skip NAME REASON
skip() { _result ok "$1" " # SKIP $2"; }

# skip_all REASON: before the plan.
skip_all() {
	printf 'KTAP version 1\n1..0 # SKIP %s\n' "$1"
	exit $KSFT_SKIP
}

# skip_rest REASON: ends the script.
skip_rest() {
	while [ $_reported -lt "$_planned" ]; do
		skip "not run" "$1"
	done
	exit
}

# bail_out REASON: for settings that cannot be right.
bail_out() {
	printf 'Bail out! %s\n' "$1"
	exit $KSFT_FAIL
}

# need_programs NAME...
need_programs() {
	local name
	for name; do
		command -v "$name" >/dev/null || skip_all "needs the program $name"
	done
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

# A read of this times out, which is a pause without a new process.
mkfifo "$SCRATCH/.silent"

# wait_until COMMAND...: until COMMAND, which only looks, succeeds.
wait_until() {
	local _deadline=$((SECONDS + TIME_LIMIT))
	until "$@"; do
		[ $SECONDS -le $_deadline ] || { diag "not within $TIME_LIMIT s: $*"; return 1; }
		read -rt 0.1 <>"$SCRATCH/.silent" || true
	done
}

# defer COMMAND...: runs COMMAND at the end, newest first. Its failure fails the script.
defer() { _deferred=("${*@Q}" "${_deferred[@]}"); }

# defer_last COMMAND...: the same, after all that defer has.
defer_last() { _last=("${*@Q}" "${_last[@]}"); }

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

_finish() {
	local status=$? step
	for step in "${_deferred[@]}" "${_last[@]}"; do
		eval "$step" || { diag "clean-up failed: $step"; _failed=1; }
	done
	rm -rf "$SCRATCH"

	[ $status = $KSFT_SKIP ] && [ $_failed = 0 ] && exit $KSFT_SKIP
	[ $status = 0 ] && [ $_failed = 0 ] && [ $_reported = "$_planned" ] && exit $KSFT_PASS
	exit $KSFT_FAIL
}

trap _finish EXIT
trap '_failed=1; exit' INT TERM
