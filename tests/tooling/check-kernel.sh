#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "make KDIR=..." explains each kernel that it cannot build for.
#
# host: yes
# kernels: stock
. "${0%/*}/runner/host.sh"

kdir=$SCRATCH/kernel
export RUSTC=$SCRATCH/rustc BINDGEN=true RUSTFMT=true
printf '#!/bin/sh\necho "rustc 1.85.1 (fake)"\n' >"$RUSTC"
chmod +x "$RUSTC"

fake_kernel() {
	rm -rf "$kdir"
	mkdir -p "$kdir"/{rust,include/generated/uapi/linux}
	echo '#define UTS_RELEASE "7.3.1-fake"' >"$kdir/include/generated/utsrelease.h"
	printf '#define LINUX_VERSION_%s\n' 'MAJOR 7' 'PATCHLEVEL 3' 'SUBLEVEL 1' \
		>"$kdir/include/generated/uapi/linux/version.h"
	printf 'CONFIG_%s\n' {RUST,64BIT,MMU,MULTIUSER,MODULES,MMU_NOTIFIER,PREEMPT_COUNT}=y \
		INFINIBAND=m INFINIBAND_ADDR_TRANS=y \
		'RUSTC_VERSION_TEXT="rustc 1.85.1 (fake)"' >"$kdir/.config"
	touch "$kdir/rust/libkernel.rmeta"
	echo 'EXPORT_SYMBOL_RUST_GPL(_RNvCs1_6kernel);' >"$kdir/rust/exports_kernel_generated.h"
	printf '0x0\t_RNvCs1_6kernel\tvmlinux\n' >"$kdir/Module.symvers"
}

# fake_source SUBLEVEL: a kernel source whose Kconfig drops CONFIG_MODULES.
fake_source() {
	mkdir -p "$SCRATCH/source"
	cat >"$SCRATCH/source/Makefile" <<-END
		VERSION = 7
		PATCHLEVEL = 3
		SUBLEVEL = $1
		olddefconfig: ; sed -i /MODULES/d \$(O)/.config
	END
	rm rust/libkernel.rmeta
}

# refused NAME REGEX DAMAGE...: runs DAMAGE on a sound kernel, and then make.
refused() {
	fake_kernel
	(cd "$kdir" && "${@:3}")
	check_fails "$1" "$2" make -C "$TOP" KDIR="$kdir" output="$SCRATCH/output"
}

# series MAJOR PATCHLEVEL
series() { sed -i "s/MAJOR 7/MAJOR $1/; s/LEVEL 3/LEVEL $2/" "$kdir/include/generated/uapi/linux/version.h"; }
accepted() { fake_kernel && series "$@" && "$TOP/scripts/check-kernel" "$kdir"; }

plan 22
fake_kernel
check "a sound kernel is accepted" "$TOP/scripts/check-kernel" "$kdir"
check "so is the oldest series" accepted 6 18
check "and one of the future" accepted 10 0
refused "an older series" "is Linux 6\.9, and ibal needs 6\.18 or later" series 6 9
refused "an unprepared tree" "not prepared.*modules_prepare" rm include/generated/uapi/linux/version.h
refused "two options are missing" "without CONFIG_MULTIUSER CONFIG_MMU_NOTIFIER.*ON_DEMAND_PAGING" \
	sed -i '/MULTIUSER\|NOTIFIER/d' .config
refused "Ubuntu's metadata is not installed" "package that has it: linux-lib-rust-7\.3\.1-fake" \
	sh -c 'rm -r rust; ln -s ../linux-lib-rust-7.3.1-fake/rust .'
refused "no kernel tree" "not a configured kernel tree.*Set KDIR" rm .config
refused "no Rust" "without Rust.*CONFIG_RUST=y" sed -i /RUST=y/d .config
refused "no RDMA" "without CONFIG_INFINIBAND"$'\n'".*Turn" sed -i /INFINIBAND=/d .config
refused "no rdma_cm" "without CONFIG_INFINIBAND_ADDR_TRANS" sed -i /ADDR_TRANS/d .config
refused "no metadata, and no source" "lacks the kernel's Rust metadata.*LINUX_SOURCE=" rm rust/libkernel.rmeta
export LINUX_SOURCE=$SCRATCH/source
refused "no such source" "source does not exist" rm rust/libkernel.rmeta
refused "another version's source" "of Linux 7\.3\.2, not 7\.3\.1" fake_source 2
refused "tools that change the config" "< CONFIG_MODULES=y.*Install the tools" fake_source 1
refused "another rustc" "another rustc.*1\.90\.0.*1\.85\.1.*RUSTC=" sed -i s/85.1/90.0/ .config
refused "an older rustc" "built by rustc 1\.78\.0.*needs 1\.85 or later" sed -i s/85.1/78.0/ .config
refused "no symbol versions" "lacks Module.symvers" rm Module.symvers
refused "foreign metadata" "does not match.*Make it again" sed -i s/Cs1/Cs2/ Module.symvers
RUSTC=$SCRATCH/none refused "no rustc" "cannot run.*Install rustc 1\.85\.1" true
BINDGEN=$SCRATCH/none refused "no bindgen" "Install bindgen" true
RUSTFMT=$SCRATCH/none refused "no rustfmt" "Install rustfmt" true
