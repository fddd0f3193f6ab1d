#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: an end before the plan is met.
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

plan 2
pass "the only result"
