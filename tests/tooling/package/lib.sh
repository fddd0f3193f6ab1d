# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What the two ways to install ibal share. Source it after tests/lib.sh.
#
# Builds run on a copy of scripts/setup/machine's root, natively. A guest then
# boots the same kernel with that root's /lib/modules.

KERNEL_DIR=$("$TOP/scripts/setup/kernel" stock) || exit
RELEASE=$(<"$KERNEL_DIR/release")
MODULES=/usr/lib/modules/$RELEASE
# Not in $SCRATCH, which may be in memory.
MACHINE=$TOP/build/machine-${SCRATCH##*.}
# The kernel's Rust metadata, which one suite leaves for the next: both ways of
# installing make it by the same rule, and that is the slowest step.
# shellcheck disable=SC2034
METADATA=$TOP/build/package-metadata

on_machine() { "$TOP/tests/tooling/package/on-machine" "$MACHINE" "$@"; }

# with_logs COMMAND...: runs it there, and shows DKMS's logs if it fails.
with_logs() { on_machine sh -c '"$@" || { tail -n 40 /var/lib/dkms/*/*/build/make.log; exit 1; }' - "$@"; }

new_machine() {
	defer remove_machine
	mkdir -p "$TOP/build" && cp -a --reflink=auto "$("$TOP/scripts/setup/machine")" "$MACHINE" &&
		on_machine apt-get update
}

# Under sudo, files in it are root's.
remove_machine() { rm -rf "$MACHINE" 2>/dev/null || sudo rm -rf --one-file-system "$MACHINE"; }

# manifest: every file but the tests' own, logs, and the records of apt and dpkg.
manifest() {
	on_machine find / -xdev -regextype egrep \
		-regex '/(home|srv|var/(log|cache|lib/(apt|dpkg)))' -prune -o \
		-type d -printf '%p/\n' -o -printf '%p %s %l\n' | sort
	on_machine sh -c "cd $MODULES && sha256sum modules.*"
}

remember_machine() { manifest >"$SCRATCH/manifest"; }
machine_is_as_before() { manifest | diff "$SCRATCH/manifest" -; }

# build_ulp NAME [MAKE_ARG]...: with the installed files alone, and the sample's own Kbuild.
build_ulp() {
	local make=(make -C "/lib/modules/$RELEASE/ibal" M="/home/samples/$1" "${@:2}")
	on_machine "${make[@]}" && on_machine "${make[@]}" modules_install INSTALL_MOD_PATH=/home/installed &&
		ls "$MACHINE/home/installed/lib/modules/$RELEASE/updates/ibal_$1".ko*
}

# check_installation: seven results. The samples must be in /home/samples.
check_installation() {
	check_equal "any user can read what ULPs build against" "" \
		"$(on_machine find "$MODULES/ibal/" ! -perm -o+r 2>&1)"
	check_fails "a ULP build that names no directory is refused" "full path" \
		on_machine make -C "$MODULES/ibal" clean
	check "a C ULP builds" build_ulp first_c
	check "a Rust ULP builds" build_ulp first_rust
	check "ibal_rping builds" build_ulp rping
	check "in a guest, they all run on the installed ibal" "$TOP/scripts/vm" --no-build \
		--log "$SCRATCH/vm.log" -- tests/tooling/package/in-guest "$MACHINE" && diag "$OUTPUT"
	check "a ULP's build cleans up" on_machine sh -ec \
		"make -C $MODULES/ibal M=/home/samples/first_c clean; ! ls /home/samples/first_c/*.ko"
}
