#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a script of the same feature as the host's, for the kernel that is not chosen.
#
# kernels: stock
. "${0%/*}/../../selftests/lib/common.sh"

plan 1
check "the checkout is found" test -e "$SELFTESTS/settings"
