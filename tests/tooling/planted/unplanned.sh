#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a result without a plan.
#
# host: yes
. "${0%/*}/../runner/host.sh"

pass "the only result"
