# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
#
# Paths and helpers shared by the scripts that run on the host.

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
CACHE=${IBAL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ibal}
SUITE=trixie
# The series of Linux that ibal is tested on, newest first.
SUPPORTED=(7.3 7.2 7.0 6.18)

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# A short hash of standard input, comments and spacing aside.
key() { sed 's/^#.*//' | tr -s '[:space:]' ' ' | sha256sum | cut -c1-12; }

# The toolchain's packages, with those of each set that IBAL_TOOLS names.
toolchain_packages() {
	local set
	for set in '' ${IBAL_TOOLS:-}; do
		grep -v '^#' "$TOP/scripts/setup/packages${set:+-$set}"
	done
}

find_toolchain() { TOOLCHAIN=$CACHE/toolchain-$SUITE-$(toolchain_packages | key); }
find_toolchain

# use_kernel KIND[-VARIANT]...: describes that kernel in the variables below, and has
# scripts/in-toolchain use its tools.
use_kernel() {
	local variant variants rt='' pages=''
	KIND=${1%%-*} SERIES=${SUPPORTED[*]} ARCH=amd64 CONFIGS=() KBUILD_FLAGS=()
	export IBAL_TOOLS=''
	[[ $1 =~ ^(stock|debug|kcsan)(-[0-9]+\.[0-9]+)?(-rt)?(-arm64(-16k|-64k)?)?(-rustc)?$ ]] ||
		die "unknown kernel '$1': choose stock, debug or kcsan, followed as needed, and in this
  order, by a series such as -${SUPPORTED[-1]}, -rt, -arm64, -arm64-16k or -arm64-64k, and -rustc"
	IFS=- read -ra variants <<<"$1"
	for variant in "${variants[@]:1}"; do
		case $variant in
		*.*) SERIES=$variant ;;
		rt) rt=rt- CONFIGS+=(rt) ;;
		*k) pages=-$variant CONFIGS+=("$variant") ;;
		arm64)
			ARCH=arm64 IBAL_TOOLS+=' arm64'
			KBUILD_FLAGS+=(ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu-
				CROSS_COMPILE_COMPAT=arm-linux-gnueabihf-) ;;
		rustc) IBAL_TOOLS+=' rustc' ;;
		esac
	done
	# Debian's name for a kernel of this kind.
	FLAVOUR=$rt$ARCH$pages
	[ "$KIND-$rt" != debug-rt- ] || CONFIGS+=(debug-rt)
	[ "$KIND" != kcsan ] || CONFIGS+=(kcsan)
	CONFIGS+=("${KIND/kcsan/debug}" "$ARCH" guest)
	[ "$KIND" = stock ] || KBUILD_FLAGS+=(LLVM=1)
	find_toolchain
}

# The options of that kernel, if it is built here. The first file that has an option decides.
kernel_options() {
	(cd "$TOP/scripts/setup/config" && awk -F= '/^CONFIG_/ && !seen[$1]++' "${CONFIGS[@]/%/.config}")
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

# debian_root DIR PACKAGES ARG...: makes DIR/root with mmdebstrap, which gets the ARGs too.
debian_root() {
	local root=$1/root
	[ ! -e "$root" ] || as_root rm -rf --one-file-system "$root"
	# A mount namespace of its own leaves no mount behind after an interrupt.
	logged "$1/log" as_root unshare --mount mmdebstrap --verbose \
		--include="$(xargs <<<"$2" | tr ' ' ,)" "$SUITE" "$root" "${@:3}"
	as_root chown -hR "$(id -u):$(id -g)" "$root" && find "$root/dev" -mindepth 1 -delete
}

# need_space GIB: in the cache.
need_space() {
	mkdir -p "$CACHE"
	[ "$(df --output=avail -BG "$CACHE" | tr -dc 0-9)" -gt "$1" ] ||
		die "the next step needs $1 GiB in $CACHE. Free some, or set IBAL_CACHE to another place"
}

# once DIR FUNCTION: runs FUNCTION unless DIR is complete. Only success marks
# it so, which lets an interrupted step run again. Concurrent callers wait.
once() {
	local dir=$1 lock status=0
	[ -e "$dir/.complete" ] && return
	mkdir -p "$dir"
	exec {lock}>"$dir.lock"
	if ! flock -n "$lock"; then
		say "Waiting for another set-up of $dir"
		flock "$lock"
	fi
	if [ ! -e "$dir/.complete" ]; then
		# With "||" here, "set -e" would not stop FUNCTION at a failed step.
		"$2" "$dir" >&2
		status=$?
		[ $status != 0 ] || touch "$dir/.complete"
	fi
	exec {lock}>&-
	return $status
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
