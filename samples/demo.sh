#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The main job, step by step. "make demo" runs this in a guest on the stock kernel.
#
# kernels: stock
# modules: mad_ping rping nvme nfs nvme_target subnet
. "${0%/*}/../tests/selftests/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"
. "$SELFTESTS/lib/nvme.sh"
. "$SELFTESTS/lib/nvme_target.sh"
. "$SELFTESTS/lib/nfs.sh"
. "$SELFTESTS/lib/opensm.sh"

step() { printf '\n== %s\n' "$1"; }
show() { sed 's/^/    /'; }

# timed_pings CLIENTS SIZE COUNT: rping checks every byte that comes back.
timed_pings() {
	local start=${EPOCHREALTIME/./} clients=() client status=0
	for _ in $(seq "$1"); do
		pings "$IP4" "$2" "$3" &
		clients+=($!)
	done
	for client in "${clients[@]}"; do
		wait "$client" || status=1
	done
	echo "$1 x $3 pings of $2 bytes in $(((${EPOCHREALTIME/./} - start) / 1000)) ms"
	return $status
}

# shown NAME COMMAND...: a check that also prints the last line of its output.
shown() { require "$@" && tail -n 1 <<<"$OUTPUT" | show; }

# shown_fio NAME OWNER COMMAND...: a check that also prints fio's figures, and OWNER's in ibal.
shown_fio() {
	require "$1" "${@:3}"
	grep -E '^ +(READ|WRITE):' <<<"$OUTPUT" | show
	echo "  ibal/stats:"
	grep " owner=$2 " "$STATS" | show
}

connected() { [ "$(grep -c 'qp=connected' "$OBJECTS")" = "$1" ]; }

REAL_TIMEOUTS=1
need_link
port_series=$(<"${0%/*}/ports/series")
[[ $(uname -r) == "$port_series"[.+-]* ]] && has_port=1 || has_port=0
plan $((26 + 6 * has_port))
echo "Linux $(uname -r), $LINK at $IP4"

step "1. A ULP in C moves MADs from a pool, under its pool key"
kernel_log_mark
require "ibal loads" load_module ibal
require "every MAD arrives with its bytes" load_module ibal_mad_ping
kernel_log | grep '^ibal_mad_ping: ' | show
unload_module ibal_mad_ping

step "2. A ULP in safe Rust serves rdma-core's rping, through a fast-registration pool"
require "ibal_rping listens on port 7174" load_module ibal_rping
shown "one client, small pings" timed_pings 1 64 200
shown "one client, the largest pings" timed_pings 1 65535 50
shown "four clients at once" timed_pings 4 4096 100

step "3. The link is deleted under traffic, and comes back"
spawn rping -c -V -a "$IP4" -p 7174 -S 4096 >/dev/null 2>&1
spawn rping -c -V -a "$IP4" -p 7174 -S 4096 >/dev/null 2>&1
require "two clients are connected" wait_until connected 2
echo "  ibal/objects:"
show <"$OBJECTS"
echo "  ibal/stats:"
show <"$STATS"
start=${EPOCHREALTIME/./}
require "the link is deleted" link_delete
echo "  ibal/objects, $(((${EPOCHREALTIME/./} - start) / 1000)) ms later:"
show <"$OBJECTS"
check_equal "no device object is left" "client listener" "$(object_types)"
require "the link is back" link_add
shown "rping passes again" timed_pings 1 4096 100

step "4. An NVMe target in safe Rust serves the stock host and nvme-cli"
require "ibal_nvme_target exports 16 MiB of memory" target_serve
require "the stock host loads" load_module nvme-rdma
require "nvme-cli discovers the target, and connects" nvme_cli_connect
nvme list | show
shown_fio "fio writes and verifies 512 bytes to 1 MiB" ibal_nvme_target verify_sizes
nvme_disconnect
require "both unload" unload_module nvme-rdma ibal_nvme_target

step "5. Linux's own NVMe host, unmodified, runs on the drop-in for ib_mr_pool"
require "nvmet-rdma exports 16 MiB of memory" nvme_serve_memory
require "the host loads, built with one forced include" nvme_load_host ibal_nvme_rdma
require "it connects" nvme_connect
shown_fio "fio writes and verifies mixed sizes at depth 32" ibal_nvme_rdma nvme_verify --size=4m
check "the MRs were ibal's" test "$(nvme_pools gets)" -ge 100
nvme_disconnect

step "6. Linux's NFS client, 500 lines shorter, runs on the request API"
if ((has_port)); then
	require "nfsd exports a tmpfs" nfs_serve -t tmpfs tmpfs
	require "the ported client mounts it" nfs_mount
	shown_fio "fio writes and verifies odd sizes at depth 32" ibal_port_nfs nfs_verify --size=4m
	check "the MRs were ibal's" test "$(counter fast_reg_pool ibal_port_nfs gets)" -ge 100
	check "it unmounts" nfs_unmount
	nfs_unserve
	check "the client unloads" unload_module ibal_port_nfs
else
	echo "  Left out: the port is for Linux $port_series."
fi

step "7. A ULP in safe Rust asks OpenSM about an InfiniBand subnet"
require "the mock provider cables two ports together" load_module ibal_mock fabric=1
require "OpenSM brings them up" opensm_start 0 4 8 <<<'Default=0x7fff : ALL=full ;'
require "ibal_subnet loads" load_module ibal_subnet retries=$((2 * TIME_LIMIT))
check_equal "it lists the nodes that saquery does" "$(saquery_nodes 1)" "$(subnet nodes 1)"
for file in nodes counters; do
	echo "  ibal_subnet/$file:"
	subnet $file 1 | show
done
opensm_stop

step "8. Everything unloads"
check "the ULPs and ibal unload" unload_module ibal_subnet ibal_nvme_rdma ibal_rping ibal
