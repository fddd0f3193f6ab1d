#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# The kernel's run_kselftest.sh runs the installed tests, in guests that have ibal and nothing
# else of the checkout: on links of their own, and on a device that they must leave alone.
#
# host: yes
# kernels: debug stock
# modules: modules samples
. "${0%/*}/runner/host.sh"
cd "$TOP" || exit

tree=$SCRATCH/tree

# away KERNEL NAME [VM_OPTION]... <SCRIPT: runs SCRIPT in the installed tree. It prints to NAME.
away() {
	{
		echo "cd $tree && mount -t tmpfs hidden ${TOP@Q} && unset RXE_IP4 RXE_IP6 &&
			rm -r /run/vm/bin /run/vm/modules/updates/{tests,samples} && depmod || exit"
		cat
	} >"$SCRATCH/$2.sh"
	scripts/vm --kernel "$1" --share "$SCRATCH" --log "$TOP/build/kselftest-$2.log" --timeout 3000 \
		"${@:3}" -- bash "$SCRATCH/$2.sh" >"$SCRATCH/$2" || { grep -B5 'not ok' "$SCRATCH/$2"; false; }
}

# verdicts NAME: of the scripts. skips NAME: the reasons for all that was skipped.
verdicts() { sed -nE 's/^(ok|not ok) [0-9]+ selftests: ibal: [^ ]+( # SKIP)?.*/\1\2/p' "$SCRATCH/$1" | sort | uniq -c | xargs; }
skips() { sed -nE 's/^# .*# SKIP //p' "$SCRATCH/$1" | sort -u; }
scripts_with() { grep -lE "$1" tests/selftests/*.sh | wc -l; }

plan 27
check_fails "it needs a directory" "DESTDIR=DIR" make kselftest-install
mkdir "$tree" && echo other:test.sh >"$tree/kselftest-list.txt"
require "it installs for the debug kernel" make kselftest-install KERNEL=debug DESTDIR="$tree"
# The toolchain root stands in for a user's machine.
require "and for a kernel of the user's" scripts/in-toolchain --bind "$SCRATCH" \
	make -j"$(nproc)" KDIR="$(scripts/setup/kernel stock)/build" kselftest-install DESTDIR="$tree"
check_equal "each script is listed once, after another collection's" \
	"other:test.sh$(cd tests/selftests && printf '\nibal:%s' *.sh)" "$(<"$tree/kselftest-list.txt")"
check "config and settings are there" ls "$tree"/ibal/{config,settings}
check_equal "the debug kernel has all that config asks for" "" \
	"$(grep -vxFf "$(scripts/setup/kernel debug)/build/.config" tests/selftests/config)"

check "the stock kernel runs them, beside another device" away stock own <<-'END'
	for setting in IBAL_DEVICE=absent IBAL_ADDRESS=192.0.2.99 'IBAL_DEVICE=rxe0 IBAL_ADDRESS=127.0.0.1'; do
		env $setting ibal/rping.sh
		echo "status $?"
	done >../refusals
	./run_kselftest.sh -c ibal
END
all=$(scripts_with .) lacking=$(scripts_with 'run_kunit|need_siw|need_iwarp|need_mock_dma')
check_equal "all pass that can run there" "$((all - lacking)) ok $lacking ok # SKIP" "$(verdicts own)"
check_equal "the others say what they need" \
	$'needs KUnit, with its results in debugfs\nneeds siw\nneeds swiotlb=force and an IOMMU' "$(skips own)"

# given KERNEL ARGUMENTS [VM_OPTION]...: three results.
given() {
	check "the $1 kernel runs them on a given device" away "$1" "given-$1" "${@:3}" <<-END
		state() { rdma dev show rxe0; rdma link show rxe0; ip address show dummy0; }
		state >../before
		ip monitor link address dev dummy0 >../changes &
		rdma monitor >../events &
		IBAL_DEVICE=rxe0 IBAL_ADDRESS=192.0.2.1 ./run_kselftest.sh $2 || exit
		state >../after
		cp ../events ../events-until-end; cp ../changes ../changes-until-end
		rdma link delete rxe0; ip link set dummy0 down
		until grep -q rxe0 ../events && test -s ../changes; do sleep 0.1; done
	END
	check "the device is the same one, as it was" cmp "$SCRATCH"/{before,after}
	check_equal "and its monitors saw no change" "" \
		"$(cat "$SCRATCH/changes-until-end"; grep rxe0 "$SCRATCH/events-until-end")"
}

given stock '-c ibal'
whole=$(scripts_with 'run_kunit|need_siw|need_iwarp|need_mock_dma|^need_own_link')
check_equal "all pass that leave it as it is" "$((all - whole)) ok $whole ok # SKIP" "$(verdicts given-stock)"
check_equal "there is one more reason to skip" "would delete or reconfigure the device" \
	"$(skips given-stock | grep -vxFf <(skips own))"

# Those that use the device, and that the stock kernel cannot run.
mapfile -t rest < <(cd tests/selftests && grep -lE 'run_kunit|need_siw' ./*.sh | xargs grep -l ^need_link)
given debug "${rest[*]/#.\//-t ibal:}" --iommu --append swiotlb=force
check_equal "they pass too" "${#rest[@]} ok" "$(verdicts given-debug)"
check_equal "with no other skip" "would delete or reconfigure the device" "$(skips given-debug)"

mapfile -t iwarp < <(cd tests/selftests && grep -l ^need_iwarp ./*.sh)
check "some run on a given iWARP device, which stays" away debug iwarp <<-END
	rdma link delete rxe0 && modprobe siw && rdma link add given type siw netdev dummy0 || exit
	before=\$(rdma dev show)
	IBAL_DEVICE=given ./run_kselftest.sh ${iwarp[*]/#.\//-t ibal:} -t ibal:rping.sh
	test "\$(rdma dev show)" = "\$before"
END
check_equal "they pass" "${#iwarp[@]} ok 1 ok # SKIP" "$(verdicts iwarp)"
check_equal "the rest says why not" \
	$'needs RoCE or InfiniBand\nwould delete or reconfigure the device' "$(skips iwarp)"

check "the report runs" away stock report <<-'END'
	ibal/report absent ../report.txt 2>../report-refusal
	ibal/report rxe0 ../report.txt -t ibal:rping.sh -t ibal:fmr-kunit.sh
END
check_match "it has the verdict, the device, the results and the log" \
	'^== rxe0: 1 passed, 0 failed, 1 skipped.*max_qp_wr.*rping.sh.*== kernel log.\[' \
	"$(<"$SCRATCH/report.txt")"
check_match "it names the devices that there are" "no RDMA device.*there are: rxe0" \
	"$(<"$SCRATCH/report-refusal")"
# No test may load a module here, so this device does not exist.
check_fails "make test-device installs the tests, and starts the report" "no RDMA device is named" \
	scripts/in-toolchain make -j"$(nproc)" KDIR="$(scripts/setup/kernel stock)/build" \
	test-device DEVICE=absent

check_match "a wrong setting fails, and is named" \
	"no RDMA device is named 'absent'.*status 1.*no interface has.*status 1.*not port 1 of rxe0.status 1" \
	"$(<"$SCRATCH/refusals")"
