#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ibal builds on arm64 with Clang, for a kernel of the user's own.
#
# host: yes
# kernels: stock
# timeout: 7200
. "${0%/*}/../tooling/runner/host.sh"
KERNEL=debug-arm64-64k
. "${0%/*}/lib/native.sh"

# The kernel was built across, so its build directory has x86-64 tools and procedural macros.
prepare_kernel() {
	mkdir -p "$MACHINE$MODULES" && cp -a "$KERNEL_DIR/modules/." "$MACHINE$MODULES" &&
		rm "$MACHINE$MODULES/build" && mkdir "$MACHINE$MODULES/build" &&
		cp "$KERNEL_DIR"/build/{.config,Module.symvers} "$MACHINE$MODULES/build/" &&
		on_machine make -C /home/linux O="$MODULES/build" -j"$(nproc)" LLVM=1 olddefconfig modules_prepare
}

plan 7
require "an arm64 machine" new_machine clang lld llvm
require "the kernel is prepared there" prepare_kernel
install_and_run LLVM=1
check_match "Clang built ibal" 'clang version' \
	"$(on_machine llvm-readelf -p .comment "$MODULES/updates/rust/ibal.ko")"
