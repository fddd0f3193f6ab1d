#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ibal builds on arm64 with GCC, from Debian's headers.
#
# host: yes
# kernels: stock
# timeout: 7200
. "${0%/*}/../tooling/runner/host.sh"
KERNEL=stock-arm64
. "${0%/*}/lib/native.sh"

plan 5
require "an arm64 machine" new_machine linux-{binary,modules,headers}-"$RELEASE"
install_and_run LINUX_SOURCE=/home/linux
