#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What scripts/vm promises.
#
# host: yes
# kernels: stock
# modules: planted
. "${0%/*}/runner/host.sh"

vm() { "$TOP/scripts/vm" --log "$SCRATCH/log" "$@"; }
seen() { cat "$share/$1"; }

share="$SCRATCH/a share, odd"
mkdir "$share"
cat >"$share/probe" <<'END'
#!/bin/bash
printf '[%s]' "$@"
echo "first" >/dev/stderr
echo "second" >/dev/stderr
pwd >"${0%/*}/cwd"
top=$PWD
cd "${0%/*}"
nproc >cpus
cp /proc/cmdline .
echo /sys/class/net/* >interfaces
{ ip -4 route show default; ip -6 route show default; } >routes
grep -c ibal /proc/modules >preloaded
modprobe ibal && modprobe -r ibal && echo yes >modprobe
rdma link >link
env -u RXE_IP4 -u RXE_IP6 bash -c ". '$top/tests/selftests/lib/common.sh'; plan 1; need_link
	check own link_delete; link_add; rdma link" >own-link
rdma link >link-after
sleep 1000 &
exit 7
END
chmod +x "$share/probe"
# shellcheck disable=SC2016
arguments=('two words' '' "it's" '$HOME' '*' $'new\nline' --)

plan 21
check_fails "an unknown kernel is refused" "choose stock, debug or kcsan" vm --kernel other -- true
check_fails "a missing share is refused" "not a directory" vm --share "$SCRATCH/none" -- true
check_fails "a bad number is refused" "positive whole number" vm --cpus many -- true

vm --share "$share" --cpus 3 --append 'ibal_probe=1' -- "$share/probe" "${arguments[@]}" \
	>"$SCRATCH/out" 2>"$SCRATCH/err"
check_equal "the exit status is passed on" 7 $?
check_equal "arguments arrive as given" "$(printf '[%s]' "${arguments[@]}")" "$(<"$SCRATCH/out")"
check_equal "standard error is kept apart" $'first\nsecond' "$(<"$SCRATCH/err")"
check_equal "the command starts in the checkout" "$TOP" "$(seen cwd)"
check_equal "--cpus" 3 "$(seen cpus)"
check_match "--append" ibal_probe=1 "$(seen cmdline)"
check_equal "there is no way out" "/sys/class/net/dummy0 /sys/class/net/lo" \
	"$(seen interfaces && seen routes)"
check_equal "ibal is not preloaded" 0 "$(seen preloaded)"
check_equal "modprobe finds ibal" yes "$(seen modprobe)"
check_match "rxe0 is active" 'rxe0/1 state ACTIVE' "$(seen link)"
check_match "a test makes a link where none is named" 'ok 1 own.*rxe_ibal/1 state ACTIVE' \
	"$(seen own-link)"
check_equal "and removes that link" "$(seen link)" "$(seen link-after)"

check_fails "a splat fails a command that succeeded" 'Call Trace.*error: kernel splat: WARNING' \
	vm --no-build -- modprobe ibal_fault fault=warning
check_fails "an oops fails" 'error: kernel splat: BUG: kernel NULL pointer' \
	vm --no-build -- modprobe ibal_fault fault=oops

# Long enough for the boot, which has just been timed, on however slow a machine.
booted=$(sed -nE 's/^\[ *([0-9]+)\..*command starts.*/\1/p' "$SCRATCH/log")
check_fails "a hang fails" 'error: hang' \
	vm --no-build --timeout $((2 * booted + 10)) -- modprobe ibal_fault fault=hang
check_match "the hung task is shown" commit_hang "$OUTPUT"

# The kernel has calibrated its TSC this badly on a busy host.
check_fails "a clock that runs fast is refused" "error: the guest's clock" \
	vm --no-build --append tsc_early_khz=167000 -- true
check_fails "and so is a slow one" "error: the guest's clock" \
	vm --no-build --append tsc_early_khz=40000000 -- true
