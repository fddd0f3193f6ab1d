#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# "git clone" and "make install" work on a Debian that has the kernel's source
# package, and "make uninstall" undoes that.
#
# host: yes
# kernels: stock
. "${0%/*}/runner/host.sh"
. "${0%/*}/package/lib.sh"

# publish: commits the checkout as it is now to a repository on the machine.
publish() {
	"$TOP/scripts/in-toolchain" env GIT_DIR="$MACHINE/srv/ibal.git" GIT_WORK_TREE="$TOP" sh -ec '
		git init -q; git add -A
		git -c user.name=test -c user.email=test@example.org commit -qm Snapshot
		git config --unset core.worktree'
}

# The running kernel is the host's, hence KDIR.
in_clone() { on_machine make -C /home/ibal KDIR="/lib/modules/$RELEASE/build" "$@"; }

plan 16
require "a fresh machine" new_machine
require "the kernel's source package installs" on_machine sh -c \
	'dpkg -i /srv/packages/*.deb && rm -r /srv/packages'
remember_machine
require "a repository" publish
require "git clone" on_machine git clone file:///srv/ibal.git /home/ibal

if [ -d "$METADATA" ]; then
	diag "the kernel's Rust metadata is that which the package made"
	mkdir -p "$MACHINE/home/ibal/build/$RELEASE"
	mv "$METADATA" "$MACHINE/home/ibal/build/$RELEASE/kernel"
fi
require "make install" in_clone -j"$(nproc)" install
check_equal "a second make finds nothing to do" "" "$(in_clone --no-print-directory 2>&1)"
check_equal "the clone is unchanged" "" "$(on_machine git -C /home/ibal status --short 2>&1)"

on_machine sh -c 'cp -R /home/ibal/samples /home/ && mv /home/ibal /home/away'
check_installation
on_machine mv /home/away /home/ibal

check "make uninstall" in_clone uninstall
check "nothing is left behind" machine_is_as_before
