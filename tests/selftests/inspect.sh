#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# What debugfs, the tracepoints, "rdma resource" and /proc show.
#
# kernels: debug stock
# modules: hotplug rping tree
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/rping.sh"

TRACING=/sys/kernel/tracing

no_pds() { local pds; pds=$(rdma resource show pd) && [[ $pds != *'[ibal]'* ]]; }

need_link
[ -d $TRACING/events ] || skip_all "needs tracefs mounted"
plan 19

REAL_TIMEOUTS=1 require "ibal loads" load_module ibal
check_equal "its time-outs, which other tests set, have their defaults" \
	"ack=4295 add=1000 cm_event=120000 establish=500 flush=2000 grace=1000 idle=10000 \
reassembly=5000 registration=10000 resolve=5000 response=4000 stall=20 stuck=10000" \
	"$(cd /sys/module/ibal_test_env/parameters && grep . ./*_ms | sed 's,^./,,; s/_ms:/=/' | xargs)"
check_match "it finds a device that was there before it" \
	"^adapter id=[0-9]+ owner=ibal state=live refs=1 name=$LINK\$" "$(objects)"

check_equal "teardown and upkeep have rescuers, for use under reclaim" \
	"kworker/R-ibal_teardown kworker/R-ibal_upkeep" \
	"$(grep -hs R-ibal /proc/[0-9]*/comm | sort | xargs)"

check_fails "an open file keeps it loaded" "in use" unload_module ibal <"$STATS"

echo >$TRACING/trace
echo 1 >$TRACING/events/ibal/ibal_object/enable
load_module ibal_test_lender
check_equal "the tree has one line for each object" \
	"adapter id=N owner=ibal state=live refs=2 name=$LINK
client id=N owner=lender state=live refs=$((2 + $(wc -w <<<"$OTHER_LINKS")))
  device id=N owner=lender state=live refs=3 uses=N name=$LINK
    domain id=N owner=lender state=live refs=2 pd=lent
      queue id=N owner=lender state=live refs=1 qpn=N qp=lent" \
	"$(objects | sed -E 's/(id|uses|qpn)=[0-9]+/\1=N/g')"
unload_module ibal_test_lender
echo 0 >$TRACING/events/ibal/ibal_object/enable
check_equal "a tracepoint follows each change of state" \
	"live closing stopping stopped releasing dead" \
	"$(sed -nE 's/.*ibal_object: queue id=[0-9]+ owner=lender state=//p' $TRACING/trace | xargs)"

kernel_log_mark
load_module ibal_test_load
wait_until logged "busy on $LINK"
check_match "rdma resource shows our PDs" 'comm \[ibal\]' "$(rdma resource show pd)"
check_match "and our QPs" 'type RC state RTS.* comm \[ibal\]' "$(rdma resource show qp)"
unload_module ibal_test_load
# The shared PD is not the ULP's, so the unloading does not wait for it.
check "and none after the ULP has gone" wait_until no_pds

load_module ibal_rping
echo 1 >$TRACING/events/ibal/ibal_mr/enable
check "a ping is answered" pings "$IP4" 64 1
echo 0 >$TRACING/events/ibal/ibal_mr/enable
check_equal "a tracepoint follows each MR" "mapped registering idle mapped registering idle" \
	"$(sed -nE 's/.*ibal_mr: pool=[0-9]+ rkey=0x[0-9a-f]+ state=//p' $TRACING/trace | xargs)"
check_match "rdma resource shows our MRs" 'comm \[ibal\]' "$(rdma resource show mr)"
check_match "the pool has its counters" '^fast_reg_pool id=[0-9]+ owner=ibal_rping .* gets=2 ' \
	"$(grep -v ' gets=0 ' "$STATS")"
unload_module ibal_rping

crowd=$((300 * $(getconf PAGESIZE) / 4096))
load_module ibal_test_crowd count=$crowd
check_equal "a tree of many pages is read whole" $crowd \
	"$(objects | grep -c '^    domain .*=crowd ')"
check_equal "and the same in small pieces" "$(cksum <$OBJECTS)" \
	"$(dd if=$OBJECTS bs=1000 status=none | cksum)"
exec {reader}<$OBJECTS
dd bs=$((2 * $(getconf PAGESIZE))) count=1 status=none <&$reader >/dev/null
unload_module ibal_test_crowd
check_match "a reader holds no teardown up, and objects are rendered only as it reads on" \
	'^[01]$' "$(grep -c crowd <&$reader)"
exec {reader}<&-

rest_needs_own_link
forged=$'x\nclient id=1'
require "a device is renamed" rdma dev set "$LINK" name "$forged"
defer rdma dev set "$forged" name "$LINK"
check_match "its name cannot forge a line" '^adapter [^'$'\n'']* name=x\\x0aclient\\x20id\\x3d1$' \
	"$(objects)"
