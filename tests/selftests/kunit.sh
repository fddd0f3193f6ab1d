#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The KUnit suites in ibal.ko and in the modules of tests/kunit.
#
# kernels: debug
# timeout: 600
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"
# shellcheck source=tests/runner/kunit.sh
. "$TOP/tests/runner/kunit.sh"

need_rxe
run_kunit "ibal $(modules_from tests/kunit)" "$TOP/rust" "$TOP/tests/kunit"
