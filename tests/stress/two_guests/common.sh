# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What both guests of tests/stress/two-guests.sh do. $1 is the directory that they share.

. "${0%/*}/../../selftests/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"

SHARED=$1
LOSS=2%
# It takes time-outs to recover from a loss.
REAL_TIMEOUTS=1

# lose SHARE: of the packets that this guest sends. Each guest has a seed of its own.
lose() { tc qdisc replace dev eth0 root netem loss "$1" seed "$HOST_NUMBER"; }

# join NUMBER: brings up rxe on the link, as host NUMBER, and loads the samples' servers.
join() {
	LINK=rxe_link NETDEV=eth0 HOST_NUMBER=$1
	modprobe virtio_net &&
		ip address add "198.51.100.$1/24" dev eth0 &&
		ip address add "2001:db8:1::$1/64" dev eth0 nodad &&
		ip link set eth0 up &&
		lose $LOSS &&
		link_add && load_modules ibal_rping ibal_mad_store ibal_disk_target
}

dropped() { tc -s qdisc show dev eth0 | sed -nE 's/.*dropped ([0-9]+).*/\1/p'; }

# tell NAME, told NAME: signals between the guests.
tell() { : >"$SHARED/$1"; }
told() { [ -e "$SHARED/$1" ]; }
