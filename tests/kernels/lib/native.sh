# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# "make install" on an arm64 Debian, with its own compilers, which qemu-user runs. A guest then loads
# the result. The interpreter is registered only in a user namespace, which needs Linux 6.7.
#
# Set KERNEL before sourcing this.

. "$TOP/tests/tooling/package/lib.sh"
. "$TOP/scripts/setup/common.sh"

KERNEL_DIR=$("$TOP/scripts/setup/kernel" "$KERNEL") || exit
RELEASE=$(<"$KERNEL_DIR/release")
MODULES=/usr/lib/modules/$RELEASE
ELF_AARCH64='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
ELF_MASK='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'

# The packages are only unpacked, so this adds what their scripts would.
unpack_root() {
	cat "$TOOLCHAIN/root/etc/apt/sources.list" "$TOOLCHAIN/backports.list" >"$1/sources.list" &&
		debian_root "$1" "$packages" "$1/sources.list" --variant=extract --architectures=arm64,amd64 &&
		ln -sf mawk "$1/root/usr/bin/awk"
}

# new_machine PACKAGE...: it has those, what ibal's package depends on, and the sources in /home.
new_machine() {
	local packages root source
	packages=$(sed -n '/^Depends: /{s///; s/([^)]*)//g; s/,//g; s/\bdkms\b//; p}' "$TOP/scripts/package/control")
	packages+=" base-files bash coreutils dash diffutils findutils grep gzip kmod libc-bin make mawk sed tar"
	packages+=" qemu-user:amd64 $*"
	root=$CACHE/native-$SUITE-$(key <<<"$packages")
	defer remove_machine
	(once "$root" unpack_root) && source=$("$TOP/scripts/setup/kernel" source "$KERNEL") &&
		cp -a --reflink=auto "$root/root" "$MACHINE" && mkdir -p "$MACHINE/home/ibal" &&
		cp -a --reflink=auto "$source/." "$MACHINE/home/linux" &&
		cp -R "$TOP"/{Kbuild,Makefile,rust,scripts} "$MACHINE/home/ibal/" &&
		cp -R "$TOP/samples" "$MACHINE/home/"
}

on_machine() {
	# shellcheck disable=SC2016
	unshare --user --map-root-user --mount bash -ec '
		mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
		printf %s "$0" >/proc/sys/fs/binfmt_misc/register
		exec "$@"' ":aarch64:M::$ELF_AARCH64:$ELF_MASK:$MACHINE/usr/bin/qemu-aarch64:F" \
		"$TOP/tests/tooling/package/on-machine" "$MACHINE" "$@"
}

# install_and_run MAKE_ARG...: four results.
install_and_run() {
	check_match "its compilers are its own" 'aarch64.*host: aarch64' "$(on_machine sh -c 'uname -m; rustc -vV')"
	require "make install" on_machine make -C /home/ibal -j"$(nproc)" KDIR="$MODULES/build" "$@" install
	require "a ULP in Rust builds" build_ulp rping "$@"
	check "they run" "$TOP/scripts/vm" --kernel "$KERNEL" --no-build --log "$SCRATCH/vm.log" -- bash -ec "
		ln -sfn ${MACHINE@Q}$MODULES $MODULES
		modprobe ibal
		insmod ${MACHINE@Q}/home/samples/rping/ibal_rping.ko
		rping -c -V -C 10 -a \$RXE_IP4 -p 7174"
}
