#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The formatter, linters and type checker of each language.
#
# timeout: 900
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"
cd "$TOP" || exit

linux=$(scripts/setup/kernel source) || exit
read -ra kernels <<<"${TEST_KERNELS:-debug stock}"

# lint LANGUAGE REGEX COMMAND...: runs COMMAND on the sources whose paths match REGEX.
lint() {
	local files
	mapfile -t files < <(scripts/sources "$1" | grep -P "$2")
	[ ${#files[@]} != 0 ] || { echo "there is no such source"; return 1; }
	scripts/in-toolchain "${@:3}" "${files[@]}"
}

plan $((8 + ${#kernels[@]}))
check rustfmt lint rust . rustfmt --check
check "imports run one way" lint rust '^rust/(?!ibal.rs)' python3 -B tests/runner/layers.py
# Only the debug kernel has KUnit, and only the stock one shows what is unused without it.
for kernel in "${kernels[@]}"; do
	check "Clippy and the C compiler, $kernel kernel" env IBAL_GOAL=./ \
		scripts/kbuild "$kernel" "$TOP" "$TOP/build/lint-$kernel" -s -k IBAL_EXTRAS=y \
		IBAL_WERROR=y CLIPPY=1 CLIPPY_DRIVER="$TOP/tests/runner/clippy-only" \
		objtool-enabled= cmd_gen_symversions_rs= cmd_gendwarfksyms=
done
check checkpatch lint c '^(?!rust/capi/exports.c)' "$linux/scripts/checkpatch.pl"
# It exports what Rust defines, so no definition can stand beside the export.
check "checkpatch, export glue" lint c ^rust/capi/exports.c "$linux/scripts/checkpatch.pl" \
	--ignore EXPORT_SYMBOL,MACRO_ARG_REUSE
check kernel-doc lint c ^rust/include/ python3 -B "$linux/tools/docs/kernel-doc" -none -Wall -Werror
check shellcheck lint shell . shellcheck --external-sources
check flake8 lint python . flake8
check mypy lint python '^(?!tests/(host|selftests|programs)/)' \
	mypy --strict --scripts-are-modules --cache-dir=build/mypy
