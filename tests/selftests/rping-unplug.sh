#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# ibal_rping loses its link, and is unloaded, under traffic.
#
# kernels: debug stock
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"

need_link
plan 11
require "load" load_module ibal_rping

rest_needs_own_link
require "traffic flows" start_traffic "$IP4"
check "the link is deleted under traffic" link_delete
check "no object of the device is left" tree_is "client listener"
stop_traffic
require "the link comes back" link_add
check "IPv4 on the new link" pings "$IP4" 65535 5
check "IPv6 on the new link" pings "$IP6" 65535 5

require "traffic flows again" start_traffic "$IP6"
check "the module unloads under traffic" unload_module ibal_rping
check "none of its objects is left" no_object ' owner=ibal_rping '
stop_traffic
check "ibal unloads" unload_module ibal
