# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# What each test that loads modules sources: ktap.sh, link.sh, and views of the kernel and of ibal.

# The scripts' directory. An installed one also has the programs, and modules/RELEASE.
SELFTESTS=${BASH_SOURCE[0]%/lib/*}
[[ $SELFTESTS == /* ]] || SELFTESTS=$PWD/$SELFTESTS
[ ! -d "$SELFTESTS/modules" ] || PATH=$SELFTESTS:$PATH

. "$SELFTESTS/lib/ktap.sh"
. "$SELFTESTS/lib/link.sh"

# Modules

_shipped=$SELFTESTS/modules/$(</proc/sys/kernel/osrelease)

# module_loaded NAME
module_loaded() { [ -e "/sys/module/${1//-/_}/initstate" ]; }

# need_modules NAME...
need_modules() {
	local name
	for name; do
		[ -e "$_shipped/$name.ko" ] || module_loaded "$name" || modprobe -qn "$name" ||
			skip_all "needs the module $name"
	done
}

# Installed test modules are in no index of modprobe's, so it cannot find what they depend on.
_insert() {
	local file=$_shipped/$1.ko name
	[ -e "$file" ] || { modprobe "$@"; return; }
	for name in $(modinfo -F depends "$file" | tr , ' '); do
		module_loaded "$name" || _insert "$name" || return
	done
	modprobe "$file" "${@:2}"
}

_unload_if_loaded() { ! module_loaded "$1" || rmmod "$1"; }

_load() {
	local before lines line status=0
	before=$'\n'$(</proc/modules)
	_insert "$@" || status=$?
	mapfile -t lines </proc/modules
	for ((line = ${#lines[@]} - 1; line >= 0; line--)); do
		set -- "${lines[line]%% *}"
		[[ $before == *$'\n'"$1 "* ]] || defer_last _unload_if_loaded "$1"
	done
	return $status
}

# load_module NAME [PARAMETER]...: what this loads is unloaded at the end. ibal_test_env comes
# first, and holds ibal's time-outs unless the script has set REAL_TIMEOUTS. MOCK_PERSONALITY and
# LEFT_OUT, a list of KUnit cases with commas, are for tests/stress/personalities.sh.
load_module() {
	module_loaded ibal_test_env ||
		_load ibal_test_env time_limit=$TIME_LIMIT hold=$((!${REAL_TIMEOUTS:-0})) \
			old_rxe="$(kernel_before 7.2 && echo y || echo n)" \
			${MOCK_PERSONALITY:+mock_only=y} ${LEFT_OUT:+"left_out=$LEFT_OUT"} \
			${LINK:+"device=$LINK"} ${IP4:+"ip4=$IP4"} ${IP6:+"ip6=$IP6"} \
			${SIW_LINK:+"siw_device=$SIW_LINK" "siw_ip4=$SIW_IP4"} || return
	[[ $1 != ibal_mock || -z ${MOCK_PERSONALITY:-} ]] || set -- "$@" personality="$MOCK_PERSONALITY"
	_load "$@"
}

# load_modules NAME...
load_modules() {
	local name
	for name; do
		load_module "$name" || return
	done
}

# block_module NAME: until the script ends, the kernel's requests for it load nothing.
block_module() {
	mkdir -p /run/modprobe.d && echo "install $1 /bin/true" >"/run/modprobe.d/ibal-$1.conf" &&
		defer rm -f "/run/modprobe.d/ibal-$1.conf"
}

# unload_module NAME...: leaves what they depend on loaded.
unload_module() { rmmod "$@"; }

# set_parameter MODULE NAME VALUE
set_parameter() { echo "$3" >"/sys/module/$1/parameters/$2"; }

# set_timeout NAME MILLISECONDS: one of ibal's own. NEVER_MS keeps it from passing.
# shellcheck disable=SC2034
NEVER_MS=3600000
set_timeout() { set_parameter ibal_test_env "$1_ms" "$2"; }

# has_mock_dma: whether both devices of the mock provider would show a wrong map, sync or unmap.
has_mock_dma() {
	[[ $(</proc/cmdline) =~ swiotlb=[0-9,]*force && -e /sys/kernel/iommu_groups/0 ]]
}
need_mock_dma() { has_mock_dma || skip_all "needs swiotlb=force and an IOMMU"; }

# The kernel

# kernel_before X.Y
kernel_before() { ! printf '%s\n' "$1" "$(</proc/sys/kernel/osrelease)" | sort -CV; }

# kernel_log_mark, kernel_log: the latter prints what was logged since the former.
kernel_log_mark() {
	_mark="test mark $$.$RANDOM.$SECONDS"
	echo "$_mark" >/dev/kmsg
}
kernel_log() { dmesg --notime | sed "1,/^$_mark\$/d"; }

# logged REGEX...: whether each matches a line of kernel_log.
logged() {
	local text pattern
	text=$(kernel_log)
	for pattern; do
		grep -qE -- "$pattern" <<<"$text" || return
	done
}

# free_bytes: with the pages on the per-CPU lists, which MemFree leaves out.
free_bytes() {
	awk -v size="$(getconf PAGESIZE)" '/pages free/ || $1 == "count:" { pages += $NF }
		END { printf "%.0f\n", pages * size }' /proc/zoneinfo
}

# A write to a 9p share, as of the test's own output, pins its buffer. So this takes a reading while
# there is none, and none has come or gone since the last.
_pins_are_steady() {
	local last=$_pins
	_pins=$(awk '/^nr_foll_pin_/ { print $2 }' <(cat /proc/sys/vm/stat_refresh /proc/vmstat))
	[ "$_pins" = "$last" ] && ! grep -qs '^[0-9a-f]\{8\} ' /proc/fs/netfs/requests
}

pinned_pages() {
	local _pins=''
	wait_until _pins_are_steady && echo $((${_pins/$'\n'/ - }))
}

# ibal's tree

OBJECTS=/sys/kernel/debug/ibal/objects STATS=/sys/kernel/debug/ibal/stats

# objects: the tree, without the machine's other RDMA devices and what is under them.
objects() {
	awk -v others=" $OTHER_LINKS " '{ depth = match($0, /[^ ]/) }
		depth <= hidden { hidden = 0 }
		$1 ~ /^(adapter|device)$/ && index(others, " " substr($NF, 6) " ") { hidden = depth }
		!hidden' $OBJECTS
}

# no_object REGEX: whether no line of the tree matches. It prints those that do.
no_object() { local tree; tree=$(objects) && ! grep -E -- "$1" <<<"$tree"; }

# object_types: the types that are in the tree, sorted, on one line.
object_types() { objects | awk '{ print $1 }' | sort -u | xargs; }
tree_is() { [ "$(object_types)" = "$1" ]; }

# counter TYPE OWNER NAME: from ibal/stats, summed over the owner's objects of that type.
counter() {
	local line sum=''
	while read -r line; do
		[[ $line =~ ^$1\ .*\ owner=$2\ (.*\ )?$3=([0-9]+) ]] && sum=$((sum + BASH_REMATCH[2]))
	done <$STATS
	echo "$sum"
}

[ $EUID = 0 ] || skip_all "needs root"
[[ $(</proc/mounts) == *" /sys/kernel/debug debugfs "* ]] || skip_all "needs debugfs mounted"
[[ ! -d $SELFTESTS/modules || -d $_shipped ]] ||
	skip_all "the test modules were built for $(ls -m "$SELFTESTS/modules"), not ${_shipped##*/}"
need_programs ip rdma
need_modules ibal
# Some tests unload it.
! module_loaded ibal || defer_last modprobe ibal
