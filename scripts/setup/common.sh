# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
#
# Paths and helpers shared by the scripts that run on the host.

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
CACHE=${IBAL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ibal}
SUITE=trixie
SERIES=7.3

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# A short hash of standard input, comments and spacing aside.
key() { sed 's/^#.*//' | tr -s '[:space:]' ' ' | sha256sum | cut -c1-12; }

TOOLCHAIN=$CACHE/toolchain-$SUITE-$(key <"$TOP/scripts/setup/packages")

known_kernel() {
	[[ $1 =~ ^(stock|debug|kcsan)$ ]] || die "unknown kernel '$1': choose stock, debug or kcsan"
}

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		die "'$1' needs root, and there is no sudo"
	fi
}

# once DIR FUNCTION: runs FUNCTION unless DIR is complete. Only success marks
# it so, which lets an interrupted step run again. Concurrent callers wait.
once() {
	local dir=$1 lock
	[ -e "$dir/.complete" ] && return
	mkdir -p "$dir"
	exec {lock}>"$dir.lock"
	if ! flock -n "$lock"; then
		say "Waiting for another set-up of $dir"
		flock "$lock"
	fi
	if [ ! -e "$dir/.complete" ]; then
		"$2" "$dir" >&2
		touch "$dir/.complete"
	fi
	exec {lock}>&-
}

# logged LOG COMMAND...: keeps the output in LOG, and shows a line of progress
# now and then, or the end of LOG on failure.
logged() {
	local log=$1
	shift
	if ! "$@" 2>&1 | awk -v file="$log" '
		{ print > file; fflush(file) }
		NR % 100 == 0 { printf "    [%d] %.68s\n", NR, $0; fflush() }' >&2; then
		tail -n 30 "$log" >&2
		die "that step failed; its whole log is $log"
	fi
}
