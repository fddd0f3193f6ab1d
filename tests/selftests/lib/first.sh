# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs one of the manual's first ULPs against rdma-core's rping. Source it after rping.sh.

_server_has_ended() { ! kill -0 "$SERVER" 2>/dev/null; }

# greets LANGUAGE LOAD_COMMAND...: the server reads the greeting, and the ULP gets it back and
# hangs up. The module is unloaded again.
greets() {
	local module=ibal_first_${1,,}
	kernel_log_mark
	# It takes the next port.
	SERVER_PORT=7173 start_server 192.0.2.1 -v || return
	"${@:2}" && logged "$module: the key is dead" && wait_until _server_has_ended &&
		unload_module "$module" &&
		grep -qx "server ping data: hello from $1" "$SCRATCH/server" && return
	stop_server
	kernel_log | cat - "$SCRATCH/server"
	return 1
}
