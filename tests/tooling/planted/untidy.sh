#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a clean-up that fails after all results passed.
#
# host: yes
. "${0%/*}/../runner/host.sh"

plan 1
defer false
pass "the only result"
