#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a clean-up that fails after all results passed.
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

plan 1
defer false
pass "the only result"
