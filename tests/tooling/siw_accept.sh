#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# With ibal_test_env, a connection on siw works even if its first message arrives during the accept.
#
# modules: planted rping
. "${0%/*}/../selftests/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"

# The peer may need the very CPU that is held up, and then its message is not early.
provoked() { pings "$SIW_IP4" 64 2 || exit; logged 'a message came early'; }

need_siw
plan 2
kernel_log_mark
require "the server and the fault load" load_modules ibal_rping ibal_slow_accept
check "pings pass after an early message" wait_until provoked
