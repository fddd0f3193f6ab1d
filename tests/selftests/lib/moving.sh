# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Two rxe links, rxe_a and rxe_b, for the address of ibal_test_moving. Source it after common.sh.

ADDRESS=198.18.0.1

add_links() {
	local side
	for side in a b; do
		ip link add ibal_$side type dummy || return
		defer ip link delete ibal_$side
		rdma link add rxe_$side type rxe netdev ibal_$side || return
		defer _remove rxe_$side
	done
}

# has_gid LINK
has_gid() { grep -qs ':ffff:c612:0001$' "/sys/class/infiniband/$1"/ports/1/gids/?; }

# listens_on LINK
listens_on() { [[ $(rdma resource show cm_id link "$1/1") == *LISTEN*"src-addr $ADDRESS:"* ]]; }

# start_ulp LINK [PARAMETER]...: once LINK has the address.
start_ulp() {
	kernel_log_mark
	wait_until has_gid "$1" && load_module ibal_test_moving "${@:2}" && listens_on "$1"
}

# check_moved LINK: four results.
check_moved() {
	check "the listener follows to $1" wait_until listens_on "$1"
	check "the old connection ends" wait_until no_object qp=connected
	unload_module ibal_test_moving
	# One end may hear of the other's end first.
	check "because its address has moved" logged "old connection: .*AddressChanged"
	check "a new connection works" logged "connected again on $1"
}
