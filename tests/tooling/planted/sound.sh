#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: nothing. The harness must let this one pass.
#
# host: yes
. "${0%/*}/../runner/host.sh"

plan 1
check "the checkout is found" test -e "$TOP/tests/run"
