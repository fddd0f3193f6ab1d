#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: an end before the plan is met.
#
# host: yes
. "${0%/*}/../runner/host.sh"

plan 2
pass "the only result"
