#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# iWARP has no MADs. Debian's kernel has no siw.
#
# kernels: debug
# shellcheck source=tests/lib.sh
. "${0%/*}/../lib.sh"

load_module siw || skip_all "needs siw"
plan 3
load_module ibal
ip link add ibal_iwarp type dummy
defer ip link delete ibal_iwarp
ip link set ibal_iwarp up
require "siw arrives" rdma link add siw_ibal type siw netdev ibal_iwarp
defer rdma link delete siw_ibal

check_fails "an agent is refused" "Operation not supported" \
	load_module ibal_test_agent device=siw_ibal
check_fails "and nothing is left" '^$' grep owner=agent "$OBJECTS"
