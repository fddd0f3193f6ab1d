# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# An nvmet-rdma target on $LINK, a host connected to it, and fio. Source it after common.sh.

NVME_NQN=nqn.2026-01.invalid.ibal:test
_nvmet=/sys/kernel/config/nvmet
_subsystem=$_nvmet/subsystems/$NVME_NQN _port=$_nvmet/ports/4420

# nvme_serve PATH: exports a file or a block device until the script ends.
nvme_serve() {
	load_module nvmet-rdma && mkdir $_subsystem $_subsystem/namespaces/1 $_port || return
	defer _nvme_unserve
	# By default a whole page of data fits in a capsule, and such a write takes no MR.
	echo 4096 >$_port/param_inline_data_size && echo 1 >$_subsystem/attr_allow_any_host &&
		printf %s "$1" >$_subsystem/namespaces/1/device_path &&
		{ [ -b "$1" ] || echo 1 >$_subsystem/namespaces/1/buffered_io; } &&
		echo 1 >$_subsystem/namespaces/1/enable &&
		echo rdma >$_port/addr_trtype && echo ipv4 >$_port/addr_adrfam &&
		echo "$IP4" >$_port/addr_traddr && echo 4420 >$_port/addr_trsvcid &&
		nvme_listen
}

# nvme_serve_memory: the same for 16 MiB of memory.
nvme_serve_memory() { truncate -s 16M "$SCRATCH/namespace" && nvme_serve "$SCRATCH/namespace"; }

# nvme_listen: needed again after the link has been deleted and added.
nvme_listen() { rm -f $_port/subsystems/$NVME_NQN && ln -s $_subsystem $_port/subsystems/; }

# The listener goes with the link, if ours. If nvmet ends it instead, lockdep reports nvmet's own
# order of locks, whenever a host's first command has overtaken its connection's last message.
_nvme_unserve() {
	{ ! own_link || _remove "$LINK"; } && rm -f $_port/subsystems/$NVME_NQN &&
		rmdir $_port $_subsystem/namespaces/1 $_subsystem && _restore_link
}

# nvme_load_host MODULE: and no other, though each connect asks for nvme-rdma by name.
nvme_load_host() { load_module "$1" && block_module nvme-rdma; }

# nvme_connect [OPTION,...]: sets $NVME_CONTROLLER, a directory in sysfs, and $NVME_DISK.
# shellcheck disable=SC2120
nvme_connect() {
	local fabrics reply options=transport=rdma,traddr=$IP4,trsvcid=4420,nqn=$NVME_NQN${1:+,$1}
	exec {fabrics}<>/dev/nvme-fabrics || return
	# An emulated guest on a busy host can miss the usual keep-alive of 5 seconds.
	printf %s "$options,queue_size=64,keep_alive_tmo=$TIME_LIMIT" >&$fabrics && read -r -u $fabrics reply
	exec {fabrics}>&-
	[[ ${reply:-} =~ ^instance=([0-9]+) ]] || return
	NVME_CONTROLLER=/sys/class/nvme/nvme${BASH_REMATCH[1]}
	defer nvme_disconnect
	nvme_wait_for_disk
}

# The host's MRs have 4 KiB pages, so merged I/Os can jump in the middle of a larger CPU page. siw
# and rxe would read on to that page's end.
nvme_wait_for_disk() {
	local file
	wait_until _nvme_find_disk || return
	[ "$(getconf PAGESIZE)" != 4096 ] || return 0
	for file in "$NVME_CONTROLLER"/nvme*/queue/nomerges; do
		echo 2 >"$file" || return
	done
}

# With multipath, the controller's own path is hidden behind its subsystem's disk.
_nvme_find_disk() {
	local disk
	for disk in /sys/block/nvme*; do
		NVME_DISK=/dev/${disk##*/}
		[[ -b $NVME_DISK && $(<"$disk/device/subsysnqn") == "$NVME_NQN" ]] && return
	done
	return 1
}

nvme_connected() { [ -e "$NVME_CONTROLLER" ]; }
nvme_disconnect() { ! nvme_connected || echo 1 >"$NVME_CONTROLLER/delete_controller"; }

# nvme_reset: returns when the controller is live again, on new queues.
nvme_reset() { echo 1 >"$NVME_CONTROLLER/reset_controller"; }

# nvme_fio ARG...: direct I/O at depth 32. Small pools of its own let fio start sooner.
nvme_fio() {
	fio --alloc-size=1024 --aux-path="$SCRATCH" --name=ibal --filename="$NVME_DISK" --thread \
		--ioengine=libaio --direct=1 --iodepth=32 "$@"
}

# nvme_verify ARG...: writes blocks of mixed sizes, and checks each soon after.
nvme_verify() {
	nvme_fio --rw=randwrite --bssplit=4k/50:8k/25:20k/17:64k/6:132k/2 --verify=crc32c \
		--verify_fatal=1 --verify_backlog=64 --verify_state_save=0 "$@"
}

# nvme_pools COUNTER: its sum over the drop-in's pools in ibal/stats.
nvme_pools() {
	awk -v name="$1" '$1 == "mr_pool" && / owner=ibal_nvme_rdma / {
		for (i = 2; i <= NF; i++)
			if (split($i, word, "=") && word[1] == name)
				sum += word[2]
	} END { print sum + 0 }' "$STATS"
}
