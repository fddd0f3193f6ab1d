# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs one of the manual's first ULPs against rdma-core's rping. Source it after lib.sh.

_listening() { [[ $(rdma resource show cm_id) == *LISTEN*rping* ]]; }

# greets LANGUAGE LOAD_COMMAND...: the server reads the greeting, and the ULP gets it back.
# The module is unloaded again.
greets() {
	local server
	kernel_log_mark
	spawn timeout 60 stdbuf -oL rping -s -v -a 192.0.2.1 >"$SCRATCH/server" 2>&1
	server=$!
	wait_until 30 _listening && "${@:2}" || return
	wait_until 30 logged "ibal_first_${1,,}: the key is dead" || { kernel_log; return 1; }
	unload_module "ibal_first_${1,,}" || return
	# It ends when the ULP hangs up.
	wait $server
	[ $? != 124 ] || { echo "the connection stayed up"; return 1; }
	cat "$SCRATCH/server"
	grep -qx "server ping data: hello from $1" "$SCRATCH/server"
}
