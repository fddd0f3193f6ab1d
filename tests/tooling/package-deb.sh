#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The DKMS package installs on a Debian that lacks the kernel's source, serves
# ULPs, and goes without a trace.
#
# host: yes
# kernels: stock
. "${0%/*}/runner/host.sh"
. "${0%/*}/package/lib.sh"

install_package() { with_logs apt-get install -y /home/ibal-dkms.deb; }
remove_package() { on_machine apt-get remove -y ibal-dkms; }

rm -rf "$METADATA"
plan 20
require "make deb" make -s -C "$TOP" deb
deb=${OUTPUT##*$'\n'}
require "a fresh machine" new_machine
cp "$deb" "$MACHINE/home/ibal-dkms.deb"
remember_machine

mv "$MACHINE"/srv/packages{,.away}
check_fails "without the kernel's source, it names what it needs" \
	"apt cannot get linux-source-[0-9.]+=" install_package
check "it can be removed after that" remove_package
check "which leaves nothing behind" machine_is_as_before
mv "$MACHINE"/srv/packages{.away,}

require "the package installs" install_package
check_match "DKMS has installed ibal" ": installed" "$(on_machine dkms status ibal -k "$RELEASE")"
cp -a "$MACHINE"/var/lib/dkms/ibal/kernel-*/ulp/build "$METADATA"
on_machine cp -R /usr/share/doc/ibal-dkms/samples /home/
check_installation

check_fails "make uninstall leaves the package's files alone" "ibal-dkms has installed" \
	on_machine sh -c "make -C /usr/src/ibal-* KDIR=$MODULES/build uninstall"
# As when the kernel is removed, or upgraded in place.
check "dkms uninstall takes the ULPs' files too" on_machine sh -ec \
	"dkms uninstall ibal/\$(dpkg-query -Wf '\${Version}' ibal-dkms) -k $RELEASE
	test ! -L $MODULES/ibal"
on_machine mkdir "$MODULES/ibal"
check_fails "DKMS does not install over make install" "run 'make uninstall' first" \
	on_machine dkms autoinstall -k "$RELEASE"
on_machine rmdir "$MODULES/ibal"
check "DKMS brings them back" on_machine sh -ec \
	"dkms autoinstall -k $RELEASE; test -f $MODULES/ibal/libibal.rmeta"

check "the package is removed" remove_package
check "nothing is left behind" machine_is_as_before
