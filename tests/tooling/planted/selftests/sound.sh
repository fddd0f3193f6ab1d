#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a namesake of the host's script, for the kernel that is not chosen.
#
# kernels: stock
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

plan 1
check "the checkout is found" test -e "$TOP/tests/lib.sh"
