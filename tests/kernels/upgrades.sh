#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# DKMS, over time: an upgrade from the released package, a ULP that is a DKMS module itself, and a
# kernel of another series that is installed later.
#
# host: yes
# kernels: stock
. "${0%/*}/../tooling/runner/host.sh"
. "${0%/*}/../tooling/package/lib.sh"
. "$TOP/scripts/setup/common.sh"

# That package builds only for Linux 7.3.
RELEASED=5489718
OTHER_KERNEL=stock-7.2
[[ $RELEASE == 7.3.*+deb* ]] || skip_all "needs Debian's packages of Linux 7.3 and 7.2"

# install_package CHECKOUT
install_package() {
	cp "$(make -s -C "$1" deb | tail -n 1)" "$MACHINE/home/ibal-dkms.deb" &&
		with_logs apt-get install -y /home/ibal-dkms.deb
}

install_release() {
	git -C "$TOP" archive --prefix=released/ $RELEASED | tar -x -C "$SCRATCH" &&
		install_package "$SCRATCH/released"
}

# Its name comes before ibal's, so DKMS would build it first if it ignored the dependency.
add_ulp() {
	local dir=$MACHINE/usr/src/a_ulp-1
	cp -R "$TOP/samples/rping" "$dir" &&
		sed -n '/^    PACKAGE_NAME=/,/^$/s/^    //p' "$TOP/Documentation/install.rst" |
		sed '/^PACKAGE_NAME/s/my_ulp/a_ulp/; s/my_ulp/ibal_rping/' >"$dir/dkms.conf" &&
		with_logs dkms install a_ulp/1 -k "$RELEASE"
}

fetch_packages() {
	logged "$1/log" "$TOP/scripts/in-toolchain" --net scripts/setup/fetch-linux \
		"$TOOLCHAIN/backports.list" "$1" packages "$other"
}

install_other_kernel() {
	(once "$CACHE/packages-$other" fetch_packages) &&
		cp "$CACHE/packages-$other"/*.deb "$MACHINE/srv/packages/" &&
		on_machine sh -c 'cd /srv/packages && dpkg-scanpackages . >Packages && apt-get update' &&
		with_logs apt-get install -y linux-{binary,modules,headers}-"$other"
}

# installed RELEASE: "MODULE/VERSION..." on one line.
installed() { on_machine dkms status -k "$1" | sed -n 's/,.*: installed.*//p' | sort | xargs; }

# runs KERNEL
runs() {
	"$TOP/scripts/vm" --kernel "$1" --no-build --log "$SCRATCH/vm.log" -- bash -ec "
		ln -sfn ${MACHINE@Q}/usr/lib/modules/\$(uname -r) /usr/lib/modules/\$(uname -r)
		modprobe ibal_rping
		modinfo -n ibal ibal_rping | grep -c /updates/dkms/ | grep -x 2
		rping -c -V -C 10 -a \$RXE_IP4 -p 7174"
}

version=$(sed -n 's/^PACKAGE_VERSION=//p' "$TOP/scripts/package/dkms.conf")
other_dir=$("$TOP/scripts/setup/kernel" "$OTHER_KERNEL") || exit
other=$(<"$other_dir/release")

plan 13
require "a fresh machine" new_machine
require "the released package installs" install_release
check_equal "DKMS has installed it" ibal/0.1.0 "$(installed "$RELEASE")"

require "the package is upgraded" install_package "$TOP"
check_equal "DKMS has installed the new version alone" "ibal/$version" "$(installed "$RELEASE")"
check_equal "nothing of the old one is left" "" \
	"$(on_machine find /usr/src /var/lib/dkms -maxdepth 2 -name '*0.1.0' 2>&1)"

require "a ULP is added to DKMS" add_ulp
check "it runs" runs stock

require "Linux $other is installed" install_other_kernel
check_equal "DKMS has built both for it" "a_ulp/1 ibal/$version" "$(installed "$other")"
check "they run on it" runs "$OTHER_KERNEL"

check "that kernel is removed" with_logs apt-get remove -y linux-{binary,modules,headers}-"$other"
check_equal "the first keeps both" "a_ulp/1 ibal/$version" "$(installed "$RELEASE")"
