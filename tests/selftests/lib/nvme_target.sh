# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Drives ibal_nvme_target, and the stock NVMe host at $IP4. Source it after nvme.sh.

TARGET=/sys/kernel/config/ibal_nvme_target

target_set() { echo "$2" >"$TARGET/$1"; }

# target_serve: 16 MiB under $NVME_NQN, on every address.
target_serve() {
	load_module ibal_nvme_target && target_set nqn "$NVME_NQN" && target_set size 16 &&
		target_set enable 1
}

target_restart() { target_set enable 0 && target_set enable 1; }

target_queues() { grep -c '^ *queue .* owner=ibal_nvme_target ' "$OBJECTS"; }
target_has_queues() { [ "$(target_queues)" = "$1" ]; }

# host_load: on a busy machine, rxe can take longer than the usual 30 s for the commands in flight.
host_load() {
	local usual
	load_module nvme-rdma && usual=$(</sys/module/nvme_core/parameters/io_timeout) &&
		defer set_parameter nvme_core io_timeout "$usual" &&
		set_parameter nvme_core io_timeout $((NEVER_MS / 1000))
}

# nvme_cli COMMAND ARG...: one of nvme-cli's fabrics commands, for the target.
nvme_cli() { nvme "$1" -t rdma -a "$IP4" -s 4420 --keep-alive-tmo="$TIME_LIMIT" "${@:2}"; }

# nvme_cli_connect: connects to what discovery finds, and sets what nvme_connect does.
nvme_cli_connect() {
	local found
	nvme_cli connect-all --reconnect-delay=1 &&
		found=$(grep -lxF "$NVME_NQN" /sys/class/nvme/*/subsysnqn) || return
	NVME_CONTROLLER=${found%/*}
	defer nvme_disconnect
	nvme_wait_for_disk
}

# bad_host CASE [NUMBER]: see programs/nvme_host.c.
bad_host() { nvme_host "$IP4" "$NVME_NQN" "$@"; }

# put_data, has_data: 256 KiB in the part of the disk that neither fio nor bad_host writes to.
put_data() {
	head -c 256K /dev/urandom >"$SCRATCH/data" &&
		dd if="$SCRATCH/data" of="$NVME_DISK" bs=256K seek=48 oflag=direct status=none
}
has_data() {
	dd if="$NVME_DISK" bs=256K skip=48 count=1 iflag=direct status=none | cmp - "$SCRATCH/data"
}

# verify_sizes ARG...: writes and verifies blocks of 512 bytes to 1 MiB. 4 KiB fit in a capsule.
# They are in sequence, since at random offsets fio shortens a block to fit the gaps that are left.
verify_sizes() {
	nvme_verify --bssplit=512/20:4k/30:4608/20:20k/20:132k/8:1m/2 --rw=write --size=8m \
		--iodepth=40 --verify_backlog=32 "$@"
}

# Sets $_reads, and $_ios, which includes the writes.
_count_ios() {
	local writes
	read -r _reads _ _ _ writes _ <"/sys/block/${NVME_DISK##*/}/stat" && _ios=$((_reads + writes))
}
_fio_runs() { kill -0 "$_fio" 2>/dev/null; }
_past_or_ended() { ! _fio_runs || { _count_ios && [ "$_ios" -gt "$1" ]; }; }

# fio_reads COUNT: waits until fio has read that many more blocks, however slowly.
fio_reads() {
	_count_ios || return
	local goal=$((_reads + $1))
	while [ "$_reads" -lt $goal ]; do
		wait_until _past_or_ended "$_ios" && _fio_runs && continue
		cat "$SCRATCH/fio"
		return 1
	done
}

# start_fio COMMAND...: runs it until stop_fio or an error, and returns once it is at work.
start_fio() {
	rm -f "$SCRATCH/stop"
	spawn "$@" --trigger-file="$SCRATCH/stop" >"$SCRATCH/fio" 2>&1
	_fio=$!
	# udev and the partition scan read less than this.
	fio_reads 16
}
start_verifying() { start_fio verify_sizes --loops=100000 "$@"; }
# Once the namespace has gone, a read returns no bytes, and fio would verify its old buffer.
start_load() {
	start_fio nvme_fio --rw=randrw --bsrange=4k-32k --size=8m --time_based --runtime=1d
}

# start_reader: stands in for fio, and starts much sooner.
_read_on() { block_load "$NVME_DISK" read 32 <<<1000000000; }
start_reader() { start_fio _read_on; }

fio_ends() {
	wait "$_fio" && return
	cat "$SCRATCH/fio"
	return 1
}
stop_fio() { touch "$SCRATCH/stop" && fio_ends; }

controller_id() { cat "$NVME_CONTROLLER/cntlid"; }
_controller_is() { [ "$(<"$NVME_CONTROLLER/state")" = "$1" ]; }

# reconnects_after COMMAND...: which ends the host's connections.
reconnects_after() {
	kernel_log_mark
	"$@" && wait_until logged 'Successfully reconnected' && wait_until _controller_is live
}

target_reload() { unload_module ibal_nvme_target && no_object ibal_nvme_target && target_serve; }

# check_bad_hosts: 10 results. The stock host is connected, and has called put_data.
check_bad_hosts() {
	local id queues
	id=$(controller_id) queues=$(<"$NVME_CONTROLLER/queue_count")
	check "bad connection requests are rejected, each with its status" bad_host bad_requests
	check "bad Connect commands fail, and name the parameter" bad_host bad_connects
	check "bad commands fail, and move no data" bad_host bad_commands
	check "a bad capsule or key ends its own connection" bad_host bad_capsules
	check "random commands are answered" bad_host random_commands 100
	check "a full queue is served, and an overrun one harms no other" bad_host full_queue
	check "I/O queues end with a reset, and with their admin queue" bad_host reset
	check "Keep Alive commands keep a controller, and silence ends it" bad_host keep_alive
	check "those hosts leave no queue behind" wait_until target_has_queues "$queues"
	check_equal "the stock host has its data and its controller" "$id" \
		"$(has_data && controller_id)"
}
