# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
#
# What each test that runs on the host sources. tests/run has built what it asks for.

TOP=$(cd "${BASH_SOURCE[0]%/*}/../../.." && pwd -P)
. "$TOP/tests/selftests/lib/ktap.sh"
