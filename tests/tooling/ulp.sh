#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "make ulp" builds C and Rust ULPs that load, and "make install" installs.
#
# host: yes
# kernels: stock
. "${0%/*}/runner/host.sh"
cd "$TOP" || exit

plan 7
symbol=$(awk '$2 ~ /^ibal_/ { print $2 }' build/stock/Module.symvers |
	grep -owhF -f - -r rust/include | sed -n 1p)

mkdir "$SCRATCH"/{c,rust,empty}
cat >"$SCRATCH/c/c_ulp.c" <<END
#include <linux/module.h>
#include <rdma/ibal.h>

void *call = $symbol;
MODULE_DESCRIPTION("A ULP without a Kbuild");
MODULE_LICENSE("GPL");
END
echo 'obj-m := rust_ulp.o' >"$SCRATCH/rust/Kbuild"
cat >"$SCRATCH/rust/rust_ulp.rs" <<'END'
//! A ULP with a Kbuild.
use ibal as _;
use kernel::prelude::*;

module! { type: Ulp, name: "rust_ulp", description: "A ULP", license: "GPL", }

struct Ulp;

impl kernel::Module for Ulp {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}
END

check_fails "a directory without sources is refused" "needs a Kbuild" make ulp M="$SCRATCH/empty"
check "a C ULP builds" make ulp M="$SCRATCH/c"
check "a Rust ULP builds" make ulp M="$SCRATCH/rust"
check "both load" scripts/vm --share "$SCRATCH" --log "$SCRATCH/log" -- sh -ec \
	"modprobe ibal; insmod $SCRATCH/c/c_ulp.ko; insmod $SCRATCH/rust/rust_ulp.ko; lsmod"
check_match "the C ULP holds ibal" $'\nibal +[0-9]+ +[0-9]+ [a-z_,]*c_ulp' "$OUTPUT"

# The toolchain root stands in for a user's machine.
kernel=$(scripts/setup/kernel stock)
check "make install" scripts/in-toolchain --bind "$SCRATCH" \
	make -j"$(nproc)" KDIR="$kernel/build" install DESTDIR="$SCRATCH/root"
installed=$SCRATCH/root/lib/modules/$(<"$kernel/release")
check "it installs the module, and what ULPs build against" ls "$installed"/updates/rust/ibal.ko* \
	"$installed"/ibal/{Module.symvers,libibal.rmeta,include/rdma/ibal.h}
