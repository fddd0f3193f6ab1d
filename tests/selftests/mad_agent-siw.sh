#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# iWARP has no MADs. Debian's kernel has no siw.
. "${0%/*}/lib/common.sh"

need_iwarp
plan 3
require "ibal loads" load_module ibal
check_fails "an agent is refused" "Operation not supported" \
	load_module ibal_test_agent "device=$SIW_LINK"
check "and nothing is left" no_object owner=agent
