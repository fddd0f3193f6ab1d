#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What the ports change. Writes build/ports.tsv, and each port's diff to build/ports.
#
# host: yes
# kernels: stock
. "${0%/*}/../tooling/runner/host.sh"
cd "$TOP" || exit

declare -A LINES_TO_REMOVE=([nfs]=500 [nvme]=80 [srp]=100)
MAX_CALLS=12
linux=$(scripts/setup/kernel source) || exit

# changed PORT a|b: the ULP's own files that the diff touches.
changed() { sed -nE "/^\+\+\+ b.include/d; s,^\+\+\+ b/,build/ports/$1/$2/,p" "build/ports/$1.diff"; }

# code PORT a|b: without comments and blank lines.
code() {
	changed "$@" | xargs scripts/in-toolchain gcc -w -fpreprocessed -dD -E -P -xc | grep '\S'
}

apply() {
	scripts/in-toolchain samples/ports/apply "$1" "$linux" "build/ports/$1" &&
		mv "build/ports/$1/$1.diff" build/ports/ &&
		patch --dry-run -s -p1 -d "$linux" -o /dev/null <"build/ports/$1.diff"
}

# Coccinelle does not keep to the kernel's width by itself.
long_lines() { sed -n 's/^+//p' "build/ports/$1.diff" | expand | grep -v '__entry' | grep '.\{101\}'; }

# Lines with three or more names, so that a brace or a bare call does not count.
_significant() { sed -E 's/^[-+]//; s/\s+/ /g; s/^ //' "$@" | grep -E '(\b\w+\b\W+){3}' | sort -u; }
copied_lines() {
	comm -12 <(_significant "samples/ports/$1"/*) <(changed "$1" a | xargs cat | _significant) |
		grep -vE '^(#include |(//|/\*) SPDX)'
}

refuses_other_source() {
	local other=$TOP/build/ports/other directory=drivers/nvme/host
	mkdir -p "$other/$directory"
	sed s/ib_drain_qp/ib_drain_sq/ "$linux/$directory/rdma.c" >"$other/$directory/rdma.c"
	scripts/in-toolchain samples/ports/apply nvme "$other" "$other/out"
}

rm -rf build/ports
printf 'port\tbefore\tafter\tcalls\n' >build/ports.tsv
plan 16
for port in nfs nvme srp; do
	require "$port: the patch applies" apply $port
	before=$(code $port a | wc -l) after=$(code $port b | wc -l)
	calls=$(code $port b | grep -oP '\bibal_\w+(?=\()' | sort -u | wc -l)
	printf '%s\t%s\t%s\t%s\n' $port "$before" "$after" "$calls" | tee -a build/ports.tsv | diag
	check "$port: it removes ${LINES_TO_REMOVE[$port]} lines or more" \
		test $((before - after)) -ge "${LINES_TO_REMOVE[$port]}"
	check "$port: it uses at most $MAX_CALLS calls" test "$calls" -le $MAX_CALLS
	check_equal "$port: no line is too long" '' "$(long_lines $port)"
	check_equal "$port: no line of its own is the kernel's" '' "$(copied_lines $port)"
done
check_fails "a rule that no longer matches is named" 'do not match this kernel: stop$' \
	refuses_other_source
