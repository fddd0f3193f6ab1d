#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a result without a plan.
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

pass "the only result"
