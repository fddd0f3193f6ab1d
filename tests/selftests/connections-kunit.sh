#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Connections on both transports: their set-up, options and events, and what a device tells.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

# Made-up port events would reach the other users of the machine's own device.
need_own_link
need_siw
ip link set "$SIW_NETDEV" arp on
run_kunit ibal_connections_kunit \
	ibal_cm_events ibal_cm_handshake ibal_cm_options ibal_device_attrs ibal_srq_failures
