#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a failure of each kind of check.
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

plan 6
check command false
check_fails "success" . echo fine
check_fails "other error" wanted sh -c 'echo other; exit 1'
check_equal equal 1 2
check_match match a b
check wait wait_until 0 false
