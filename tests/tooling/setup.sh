#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# A set-up that cannot work says what to do before its long steps, and a step that failed runs again.
#
# host: yes
# kernels: stock
. "${0%/*}/runner/host.sh"
. "$TOP/scripts/setup/common.sh"

# demo_with CACHE [VARIABLE=VALUE]...
demo_with() { env -u IBAL_PREBUILT IBAL_CACHE="$1" "${@:2}" make -s -C "$TOP" demo; }

mkdir "$SCRATCH/bin"
printf '#!/bin/sh\necho Avail 5G\n' >"$SCRATCH/bin/df"
chmod +x "$SCRATCH/bin/df"

# A cache with a toolchain and no kernel.
toolchain=$SCRATCH/bare/${TOOLCHAIN##*/}
mkdir -p "$toolchain"
cp "$TOOLCHAIN"/{.complete,backports.list} "$toolchain/"
ln -s "$TOOLCHAIN/root" "$toolchain/"

succeed() { echo succeed >>"$1/runs"; }
give_up() { echo give_up >>"$1/runs" && false; }
fail_midway() { false; succeed "$1"; }

# As the set-up's scripts call it. "set -e" would do nothing in a subshell of a check.
export -f once fail_midway succeed
once_with_errexit() { bash -ec 'once "$@"' - "$@"; }

plan 10
check_fails "a path with a space" 'space or a colon.*set IBAL_CACHE' demo_with "$SCRATCH/a cache"
check_fails "too little disk space" 'needs 12 GiB.*set IBAL_CACHE' \
	demo_with "$SCRATCH/small" PATH="$SCRATCH/bin:$PATH"
check_fails "no supported series in Debian" 'neither binaries nor a source package.*make KDIR=DIR' \
	demo_with "$SCRATCH/bare" IBAL_HIDE=linux
check_match "no other error follows" $'that step failed[^\n]*\nmake[^\n]*Error 1$' "$OUTPUT"

step=$SCRATCH/step
check_fails "a step's failure is returned" '^$' once "$step" give_up
check_fails "a step stops at its first failure" '^$' once_with_errexit "$step" fail_midway
check "it can be tried again" once "$step" succeed
check "once it is complete, it is passed over" once "$step" give_up
check_equal "it ran until it succeeded" "give_up succeed" "$(xargs <"$step/runs")"
check "its lock is free" flock -n "$step.lock" true
