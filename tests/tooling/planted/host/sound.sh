#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: nothing. The harness must let this one pass.
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

plan 1
check "the checkout is found" test -e "$TOP/tests/lib.sh"
