#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The consumers in tests/api/compat pin every public item, and the commands are all there.
# compat-names.sh loads the consumers.
#
# host: yes
# kernels: stock
. "${0%/*}/../tooling/runner/host.sh"
cd "$TOP" || exit

api=$TOP/build/doc/json
missing() { scripts/in-toolchain --bind "$SCRATCH" python3 -B tests/api/compat/missing.py "$@"; }

# all_found KIND REGEX TEXT: for each name of that kind, REGEX with it in place of % matches TEXT.
all_found() {
	local name names status=0
	read -ra names < <(sed -n "s/^$1 //p" tests/api/compat/commands | xargs | grep .) || return
	for name in "${names[@]}"; do
		grep -qE -- "${2/\%/$name}" <<<"$3" || { echo "$1 $name is gone"; status=1; }
	done
	return $status
}

plan 9
require "rustdoc lists the crate" scripts/kbuild stock "$TOP" "$TOP/build/doc/objects" -s \
	IBAL_RUSTDOC="$api" IBAL_RUSTDOC_FLAGS=--output-format=json
check "every item in C is pinned" missing c rust/include/rdma tests/api/compat/c
check "every item in Rust is pinned" missing rust "$api/ibal.json" tests/api/compat/rust

cp -r rust/include/rdma tests/api/compat/rust "$SCRATCH"
sed -i 's/^\tu32 grow;/&\n\tu64 novel;/' "$SCRATCH/rdma/ibal_mad.h"
check_fails "a new field in C is noticed" '^ibal_mad.h: FIELD\(struct ibal_mad_pool_attr, novel, u64\);$' \
	missing c "$SCRATCH/rdma" tests/api/compat/c
sed -i 's|^function! { Queue::number|// &|; /{ Cq =>/s/ Sync +//' "$SCRATCH/rust/verbs.rs"
check_fails "so are a method and a trait in Rust that have no pin" 'Cq => Sync .*Queue::number' \
	missing rust "$api/ibal.json" "$SCRATCH/rust"

help=$(make help)
check "make has its targets" all_found make '^\.PHONY:.* %( |$)' "$(<Makefile)"
check "and its variables" all_found make-variable '\b%\b' "$help"
check "scripts/vm has its options" all_found vm '^ +% ' "$(scripts/vm --help 2>&1)"
check "the environment is still read" all_found environment '\$\{%:?-' \
	"$(cat scripts/vm scripts/setup/common.sh tests/selftests/lib/link.sh)"
