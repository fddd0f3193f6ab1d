# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# The RDMA devices that tests run on. common.sh sources this.

_DEVICES=/sys/class/infiniband
OTHER_LINKS=''

# need_link: sets $LINK, $NETDEV, $IP4 and $IP6, which may be empty. The device is the first of:
#
# - the user's, named by IBAL_DEVICE or IBAL_ADDRESS, which tests only send traffic through;
# - the rxe link at $RXE_IP4 and $RXE_IP6, which a guest of scripts/vm has;
# - a new rxe link.
need_link() {
	local device
	if ! own_link; then
		_use_given_link
		! _is_iwarp || skip_all "needs RoCE or InfiniBand"
	elif [[ -n ${RXE_IP4:-} && -n ${RXE_IP6:-} ]]; then
		IP4=$RXE_IP4 IP6=$RXE_IP6 NETDEV=$(_netdev_with "$RXE_IP4")
		LINK=$(grep -lsxF "$NETDEV" "$_DEVICES"/*/parent) || skip_all "no rxe link is at $RXE_IP4"
		LINK=${LINK%/parent} LINK=${LINK##*/}
		defer _restore_link
	else
		LINK=rxe_ibal NETDEV=ibal_dummy IP4=198.51.100.1 IP6=2001:db8:1::1
		{ modprobe rdma_rxe && _add_netdev $NETDEV $IP4 $IP6 && link_add; } ||
			skip_all "cannot make an rxe link"
		defer _remove $LINK
	fi
	{ module_loaded rdma_ucm && module_loaded ib_umad; } || modprobe -a rdma_ucm ib_umad ||
		skip_all "needs rdma_ucm and ib_umad"
	for device in "$_DEVICES"/*; do
		[ "${device##*/}" = "$LINK" ] || OTHER_LINKS+=" ${device##*/}"
	done
}

# own_link: whether tests may delete and reconfigure $LINK.
own_link() { [ -z "${IBAL_DEVICE:-}${IBAL_ADDRESS:-}" ]; }

# need_own_link, before the plan, and rest_needs_own_link, after it.
_NOT_OURS="would delete or reconfigure the device"
need_own_link() { own_link || skip_all "$_NOT_OURS"; need_link; }
rest_needs_own_link() { own_link || skip_rest "$_NOT_OURS"; }

need_ip6() { [ -n "$IP6" ] || skip_all "needs an IPv6 address on $NETDEV"; }

# with_ip6 CHECK NAME ARG...: runs that check, or skips it.
with_ip6() { if [ -n "$IP6" ]; then "$@"; else skip "$2" "needs an IPv6 address on $NETDEV"; fi; }

_netdev_with() { ip -o address show to "$1" 2>/dev/null | awk '{ print $2; exit }'; }

# _address_of NETDEV 4|6
_address_of() {
	ip -o "-$2" address show dev "$1" scope global | awk '{ sub("/.*", "", $4); print $4; exit }'
}

# _netdevs_of DEVICE: those of its GIDs on port 1 for RoCE, and its adapter's for IPoIB.
_netdevs_of() {
	grep -hs . "$_DEVICES/$1"/ports/1/gid_attrs/ndevs/*
	[[ $(<"$_DEVICES/$1/ports/1/link_layer") != InfiniBand ]] || ls "$_DEVICES/$1/device/net"
} 2>/dev/null

_link_on() {
	local device
	for device in "$_DEVICES"/*; do
		! grep -qxF -- "$1" <(_netdevs_of "${device##*/}") || { echo "${device##*/}"; return; }
	done
	return 1
}

_is_iwarp() { [[ $(<"$_DEVICES/$LINK/node_type") == *RNIC ]]; }

_use_given_link() {
	local given=${IBAL_ADDRESS:-} address
	LINK=${IBAL_DEVICE:-} NETDEV='' IP4='' IP6=''
	[[ -z $LINK || ($LINK != */* && -d $_DEVICES/$LINK/ports) ]] ||
		bail_out "IBAL_DEVICE: no RDMA device is named ${LINK@Q}; there are: $(ls -m $_DEVICES)"
	for address in ${given//,/ }; do
		address=${address%/*} NETDEV=$(_netdev_with "$address")
		[ -n "$NETDEV" ] || bail_out "IBAL_ADDRESS: no interface has the address ${address@Q}"
		[ -n "$LINK" ] || LINK=$(_link_on "$NETDEV") ||
			bail_out "IBAL_ADDRESS: $address is on $NETDEV, which has no RDMA device"
		grep -qxF -- "$NETDEV" <(_netdevs_of "$LINK") ||
			bail_out "IBAL_ADDRESS: $address is on $NETDEV, which is not port 1 of $LINK"
		if [[ $address == *:* ]]; then IP6=$address; else IP4=$address; fi
	done
	[ -n "$LINK" ] || bail_out "IBAL_ADDRESS has no address in it"
	: "${NETDEV:=$(_netdevs_of "$LINK" | head -n 1)}"
	[ -n "$NETDEV" ] || bail_out "port 1 of $LINK has no network interface"
	: "${IP4:=$(_address_of "$NETDEV" 4)}" "${IP6:=$(_address_of "$NETDEV" 6)}"
	[ -n "$IP4" ] || bail_out "$NETDEV, the interface of $LINK, needs an IPv4 address"
}

# _add_netdev NAME IP4 IP6
_add_netdev() {
	ip link add "$1" type dummy || return
	defer ip link delete "$1"
	ip -batch - <<-END
		address add $2/24 dev $1
		address add $3/64 dev $1 nodad
		link set $1 up
	END
}

_remove() { [ ! -e "$_DEVICES/$1" ] || rdma link delete "$1"; }
_restore_link() { [ -e "$_DEVICES/$LINK" ] || link_add; }

# Active, and with GIDs for both addresses, which the core adds from a workqueue.
_link_ready() {
	local port=$_DEVICES/$LINK/ports/1 gids
	gids=$(cat "$port"/gids/? 2>/dev/null)
	[[ $(<"$port/state") == *ACTIVE && $gids == *0000:ffff:* && $gids =~ (^|$'\n')([1-9a-e]|f[cd]) ]]
}

# link_add: brings $LINK back, and waits until it can be used.
link_add() { own_link && rdma link add "$LINK" type rxe netdev "$NETDEV" && wait_until _link_ready; }

# link_delete: returns when every client has let go of the device.
link_delete() { own_link && rdma link delete "$LINK"; }

# make_siw, need_siw: a new $SIW_LINK, with the addresses $SIW_IP4 and $SIW_IP6.
make_siw() {
	modprobe -qa siw rdma_ucm || return
	SIW_LINK=siw_ibal SIW_NETDEV=ibal_siw SIW_IP4=203.0.113.1 SIW_IP6=2001:db8:2::1
	_add_netdev $SIW_NETDEV $SIW_IP4 $SIW_IP6 && defer _remove $SIW_LINK && siw_add
}
need_siw() { make_siw || skip_all "needs siw"; }

# need_iwarp: as need_siw, but the user's device takes the link's place if it is iWARP. Then
# rest_needs_own_siw, after the plan, skips what would delete it.
need_iwarp() {
	local LINK NETDEV IP4 IP6
	if own_link || ! { _use_given_link && _is_iwarp; }; then
		need_siw
	else
		need_ip6
		modprobe rdma_ucm || skip_all "needs rdma_ucm"
		SIW_LINK=$LINK SIW_IP4=$IP4 SIW_IP6=$IP6 _iwarp_given=yes
	fi
}
rest_needs_own_siw() { [ -z "${_iwarp_given:-}" ] || skip_rest "$_NOT_OURS"; }

siw_add() { rdma link add "$SIW_LINK" type siw netdev "$SIW_NETDEV"; }
siw_delete() { rdma link delete "$SIW_LINK"; }
