#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: KUnit cases that fail and skip, and a suite that never runs.
#
# kernels: debug
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

# shellcheck source=tests/runner/kunit.sh
. "$TOP/tests/runner/kunit.sh"

run_kunit ibal_fault "$TOP/tests/harness"
