# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What each port has to pass. A script sets $MODULE, and defines:
#
#   verify ARG...  fio, verifying writes of mixed and odd sizes
#   load           fio, until it is killed or gets an error

mrs() { counter fast_reg_pool "$MODULE" "$1"; }
connections() { awk -v owner="owner=$MODULE" '$1 == "conn" && $3 == owner { print $2 }' "$OBJECTS"; }

_got() { local gets; gets=$(mrs gets) && [ "${gets:-0}" -ge "$1" ]; }
# goes_on: until another hundred MRs have been used.
goes_on() { wait_until _got $(($(mrs gets) + 100)); }

_idle() { [ "$(mrs out) $(mrs leaked)" = "0 0" ]; }
all_mrs_return() { wait_until _idle; }

# starved_run ARG...: on new connections, whose pools cannot grow beyond their minimum.
starved_run() {
	local misses size
	load_module ibal_test_faults starve=1 || return
	misses=$(mrs misses) size=$(mrs allocated)
	verify --size=4m --iodepth=64 "$@" && set_parameter ibal_test_faults starve 0 || return
	echo "$size MRs, $misses misses before; $(mrs allocated) and $(mrs misses) after"
	[ "$(mrs misses)" -gt "$misses" ]
}

# Subshells leave fio a child of theirs, so the signal goes to the group.
killed_runs() {
	for _ in 1 2 3; do
		set -m
		load >/dev/null 2>&1 &
		set +m
		goes_on || return
		kill -9 -- -$!
		wait $! 2>/dev/null
	done
	all_mrs_return
}

# start_verifying [ARG]..., stop_verifying: fio runs between the two, and must find no error.
# shellcheck disable=SC2120
start_verifying() {
	rm -f "$SCRATCH/stop"
	spawn verify --size=8m --loops=10000 --trigger-file="$SCRATCH/stop" "$@" >"$SCRATCH/fio" 2>&1
	FIO=$!
	defer _end_fio $FIO
	goes_on
}
# An I/O error ends fio, which the script only sees as a wait that fails.
_end_fio() { touch "$SCRATCH/stop" && wait "$1" 2>/dev/null; grep ^fio: "$SCRATCH/fio" | diag; true; }
stop_verifying() { touch "$SCRATCH/stop" && fio_outcome; }
fio_outcome() { wait "$FIO" || { cat "$SCRATCH/fio"; return 1; }; }

_replaced() { local now; now=$(connections) && [ -n "$now" ] && ! grep -qFx "$1" <<<"$now"; }

# reconnects COMMAND...: after it, all connections are new, and carry I/O.
reconnects() {
	local old
	old=$(connections) && [ -n "$old" ] && "$@" && wait_until _replaced "$old" && goes_on
}

bad_key() { set_parameter ibal_test_faults bad_key 1; }

# check_common ARG...: 5 results. The arguments make fio need more MRs than the minimum.
# shellcheck disable=SC2120
check_common() {
	require "fio verifies with a starved pool" starved_run "$@" && diag "${OUTPUT##*$'\n'}"
	check "fio verifies mixed and odd sizes" verify --size=8m
	check "all MRs return" all_mrs_return
	check "processes are killed in mid-I/O" killed_runs
	check "fio verifies after that" verify --size=1m
}

# check_unplug: 4 results, for a disk.
check_unplug() {
	spawn load >"$SCRATCH/fio" 2>&1
	FIO=$!
	require "fio is at work" goes_on
	require "the link is deleted under it" link_delete
	check_fails "fio ends with an I/O error" 'io_u error' fio_outcome
	check_equal "only the module's client is left" client "$(object_types)"
}

# make_backing_disk SIZE: sets $BACKING_DISK, which has 512-byte sectors.
make_backing_disk() {
	load_module loop && truncate -s "$1" "$SCRATCH/disk" &&
		BACKING_DISK=$(losetup --find --show "$SCRATCH/disk") && defer losetup -d "$BACKING_DISK"
}

# disk_fio DISK ARG...
disk_fio() {
	fio --alloc-size=1024 --aux-path="$SCRATCH" --name=ibal --filename="$1" --thread \
		--ioengine=libaio --direct=1 --iodepth=32 --iomem_align=512 \
		--bssplit=512/15:3584/15:4k/20:8704/20:20k/20:66048/8:516k/2 "${@:2}"
}

disk_verify() {
	disk_fio "$@" --rw=randwrite --verify=crc32c --verify_fatal=1 --verify_backlog=64 \
		--verify_state_save=0
}

disk_load() { disk_fio "$@" --rw=randrw --time_based --runtime=1d; }
