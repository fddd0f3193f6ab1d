#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a failure of each kind of check.
#
# host: yes
. "${0%/*}/../runner/host.sh"

plan 6
check command false
check_fails "success" . echo fine
check_fails "other error" wanted sh -c 'echo other; exit 1'
check_equal equal 1 2
check_match match a b
TIME_LIMIT=0 check wait wait_until false
