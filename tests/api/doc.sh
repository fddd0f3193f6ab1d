#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The manual builds without a warning, its references are whole, and its
# examples and the README's compile.
#
# host: yes
# kernels: stock
. "${0%/*}/../tooling/runner/host.sh"
cd "$TOP" || exit

html=build/doc/html

# each_in FILE...: the files hold each line of standard input, of which there is one at least.
each_in() {
	local text seen='' missing=0
	while read -r text; do
		seen=yes
		grep -qF -- "$text" "$@" || { echo "$text is not in $*"; missing=1; }
	done
	[ -n "$seen" ] && [ $missing = 0 ]
}

c_anchors() { sed -nE 's/^ \* (ibal_\w+)\(\) - .*/id="c.\1"/p' rust/include/rdma/*.h; }
types() { sed -nE '/ROOT/d; s/.*Kind = .*c"(\w+)".*/\1/p' rust/verbs/kinds.rs; }
pages() { basename -s .rst Documentation/*.rst | grep -vx index | sort; }
contents() { sed -nE 's/^   ([a-z-]+)$/\1/p' Documentation/index.rst | sort; }
readme_links_exist() { grep -oP '\]\(\K[^)]+' README.md | xargs ls -d; }

plan 8
check "make doc" make doc
check "the C reference has every call" each_in $html/c-api.html < <(c_anchors)
check "the Rust reference is where the manual links to" \
	grep -q struct.FastRegPool.html "$html/$(grep -o 'rust/[a-z/]*\.html' $html/rust-api.html)"
check "the index lists every page" diff <(pages) <(contents)
check "the README's links lead to files" readme_links_exist
check "the tree's picture has every type" each_in Documentation/concepts.rst < <(types)

cp tests/api/manual/*_examples.* "$SCRATCH"
printf '%s\n' 'obj-m := c_examples.o rust_examples.o' 'ccflags-y += -Werror' \
	'rustflags-y += -Dwarnings' >"$SCRATCH/Kbuild"
awk -v dir="$SCRATCH" -f tests/api/manual/extract.awk README.md Documentation/*.rst \
	>"$SCRATCH/blocks"
check "tests/api/manual has a place for every code block" each_in tests/api/manual/*_examples.* \
	< <(sed 's/.*/"&"/' "$SCRATCH/blocks")
check "they compile" make ulp M="$SCRATCH"
