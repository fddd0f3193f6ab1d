#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a script that the hang before it keeps from running.
. "${0%/*}/../../selftests/lib/common.sh"

plan 1
check "the checkout is found" test -e "$SELFTESTS/settings"
