#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "make KDIR=..." explains each kernel that it cannot build for.
#
# kernels: stock
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"

kdir=$SCRATCH/kernel
export RUSTC=$SCRATCH/rustc BINDGEN=true
printf '#!/bin/sh\necho "rustc 1.85.1 (fake)"\n' >"$RUSTC"
chmod +x "$RUSTC"

fake_kernel() {
	rm -rf "$kdir"
	mkdir -p "$kdir/rust"
	printf 'CONFIG_%s\n' RUST=y MODULES=y INFINIBAND=m INFINIBAND_ADDR_TRANS=y \
		'RUSTC_VERSION_TEXT="rustc 1.85.1 (fake)"' >"$kdir/.config"
	touch "$kdir/rust/libkernel.rmeta"
	echo 'EXPORT_SYMBOL_RUST_GPL(_RNvCs1_6kernel);' >"$kdir/rust/exports_kernel_generated.h"
	printf '0x0\t_RNvCs1_6kernel\tvmlinux\n' >"$kdir/Module.symvers"
}

# refused NAME REGEX DAMAGE...: runs DAMAGE on a sound kernel, and then make.
refused() {
	fake_kernel
	(cd "$kdir" && "${@:3}")
	check_fails "$1" "$2" make -C "$TOP" KDIR="$kdir"
}

plan 11
fake_kernel
check "a sound kernel is accepted" "$TOP/scripts/check-kernel" "$kdir"
refused "no kernel tree" "not a configured kernel tree.*Set KDIR" rm .config
refused "no Rust" "without Rust.*CONFIG_RUST=y" sed -i /RUST=y/d .config
refused "no RDMA" "without CONFIG_INFINIBAND"$'\n'".*Turn" sed -i /INFINIBAND=/d .config
refused "no rdma_cm" "without CONFIG_INFINIBAND_ADDR_TRANS" sed -i /ADDR_TRANS/d .config
refused "no metadata" "lacks the kernel's Rust metadata.*modules_prepare" rm rust/libkernel.rmeta
refused "another rustc" "another rustc.*1\.90\.0.*1\.85\.1.*RUSTC=" sed -i s/85.1/90.0/ .config
refused "no symbol versions" "lacks Module.symvers" rm Module.symvers
refused "foreign metadata" "does not match.*Make it again" sed -i s/Cs1/Cs2/ Module.symvers
RUSTC=$SCRATCH/none refused "no rustc" "cannot run.*Install rustc 1\.85\.1" true
BINDGEN=$SCRATCH/none refused "no bindgen" "Install bindgen" true
