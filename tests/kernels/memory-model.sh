#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# herd7 runs the litmus test of each lock-free structure against the kernel's memory model. The
# outcome that a test names must be forbidden, and must be allowed once its barriers are gone.
#
# host: yes
# kernels: stock
. "${0%/*}/../tooling/runner/host.sh"
. "$TOP/scripts/setup/common.sh"
TESTS=("$TOP"/tests/kernels/litmus/*.litmus)
# Debian 13 has no herd7.
HERD_SUITE=forky
HERD=$CACHE/herd-$HERD_SUITE

# A mirror that is a snapshot needs the host's setting.
unpack_herd() {
	apt-config dump Acquire::Check-Valid-Until >"$1/apt.conf" &&
		SUITE=$HERD_SUITE debian_root "$1" herdtools7 --variant=extract --aptopt="$1/apt.conf"
}

set_up() {
	local source
	(once "$HERD" unpack_herd) && source=$("$TOP/scripts/setup/kernel" source stock) &&
		cp "$source"/tools/memory-model/*.{bell,cat,cfg,def} "$SCRATCH" &&
		sed -E 's/__fence\{[^}]*\}/__fence{barrier}/; s/\{(MB|ACQUIRE|RELEASE)\}/{ONCE}/' \
			"$SCRATCH/linux-kernel.def" >"$SCRATCH/relaxed.def"
}

# verdict TEST MACROS: whether the outcome occurs, after any flag, such as a data race.
verdict() {
	local usr=$HERD/root/usr
	local lib=$usr/lib/x86_64-linux-gnu
	env -C "$SCRATCH" "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$usr/bin/herd7" \
		-set-libdir "$usr/share/herdtools7/herd" -conf linux-kernel.cfg -macros "$2" "$1" |
		awk '$1 == "Flag" { print $2 } $1 == "Observation" { print $3 }'
}

named_files() { grep -ohE '[a-z_/]+\.rs' "${TESTS[@]}" | sort -u; }

missing_files() {
	local file
	for file in $(named_files); do
		[ -e "$TOP/rust/$file" ] || echo "$file"
	done
}

# The files that order accesses without a lock, and that no test names.
untested_files() {
	local ordering='\b(Acquire|Release|Full)\)|\.(read_acquire|set_release)\(|acquire_after_branch\('
	ordering+='|\.(cmpxchg|xchg|fetch_add)\((?!.*Relaxed)'
	(cd "$TOP/rust" && grep -rlP --include='*.rs' --exclude-dir=compat "$ordering" -- *) |
		grep -vxFf <(named_files)
}

plan $((3 + 2 * ${#TESTS[@]}))
require "herd7 and the model" set_up
for test in "${TESTS[@]}"; do
	name=$(basename "$test" .litmus)
	check_equal "$name: forbidden" Never "$(verdict "$test" linux-kernel.def)"
	check_match "$name: allowed without barriers" 'Sometimes$' "$(verdict "$test" relaxed.def)"
done
check_equal "each file that a test names exists" "" "$(missing_files)"
check_equal "each file with a barrier has a test" "" "$(untested_files)"
