# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs KUnit suites by loading their modules, and reports each case. Source it after common.sh.

[ -d /sys/module/kunit ] || modprobe -q kunit
[ -d /sys/kernel/debug/kunit ] || skip_all "needs KUnit, with its results in debugfs"

# Turns the nested KTAP of SUITE into lines of "pass|fail|skipped NAME" and "diag TEXT".
_flatten_kunit_results() {
	awk -v suite="$1" -v left_out=",${LEFT_OUT:-}," '
		/^    1\.\.[0-9]+$/ { planned = substr($1, 4) + 0 }
		/^    (not )?ok [0-9]+ / {
			verdict = $1 != "ok" ? "fail" : /# SKIP/ || skipped ? "skipped" : "pass"
			sub(/^ *(not )?ok [0-9]+ /, "")
			is_wanted = !index(left_out, "," $1 ",")
			if (is_wanted && verdict != "pass")
				printf "%s", notes
			if (is_wanted)
				print verdict, suite "." $0 (skipped && !/# SKIP/ ? " # SKIP in part" : "")
			notes = ""; cases++; skipped = 0; failures += verdict == "fail"
			next
		}
		/^        ok .*# SKIP/ { skipped = 1 }
		/^ok 1 / { suite_passed = 1 }
		!/KTAP version|# Subtest|^ *1\.\./ { notes = notes "diag " $0 "\n" }
		END {
			if (!cases || cases != planned || (!suite_passed && !failures))
				printf "%sfail %s ends well, with all its cases\n", notes, suite
		}' "/sys/kernel/debug/kunit/$1/results"
}

_skipped() { skip "${1%% # SKIP*}" "${1#* # SKIP }"; }

# run_kunit "MODULE..." SUITE...: a whole test script, plan included. Each SUITE must report. The
# mock provider comes too, where it can; cases skip the devices that are absent.
run_kunit() {
	local module suite verdict text foreign results=$SCRATCH/results
	foreign=$(ls /sys/kernel/debug/kunit)
	! has_mock_dma || set -- "ibal_mock $1" "${@:2}"
	{
		for module in $1; do
			load_module "$module" >&2 && verdict=pass || verdict=fail
			echo "$verdict $module loads"
		done
		for suite in $({ printf '%s\n' "${@:2}"
			grep -vxF "$foreign" <(ls /sys/kernel/debug/kunit); } | sort -u); do
			if [ -e "/sys/kernel/debug/kunit/$suite" ]; then
				_flatten_kunit_results "$suite"
			else
				echo "fail $suite reported nothing"
			fi
		done
	} >"$results"

	plan "$(grep -cv '^diag' "$results")"
	while read -r verdict text; do
		"${verdict/skipped/_skipped}" "$text"
	done <"$results"
}
