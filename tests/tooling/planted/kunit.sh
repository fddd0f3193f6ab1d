#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: KUnit cases that fail and skip, and a suite that never runs.
. "${0%/*}/../../selftests/lib/common.sh"

. "$SELFTESTS/lib/kunit.sh"

run_kunit ibal_fault planted silent
