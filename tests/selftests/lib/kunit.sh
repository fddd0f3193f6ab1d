# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Runs KUnit suites by loading their modules, and reports each case. Needs lib.sh.

# Prints the name of each suite that the Rust and C files below DIR... declare.
declared_kunit_suites() {
	find "$@" -name '*.rs' -exec sed -nE 's/^\s*#\[(\w+::)*kunit_tests\((\w+)\)\].*/\2/p' {} + \
		-o -name '*.c' -exec sed -nE \
		'/struct kunit_suite .*= \{/,/^\}/s/^\s*\.name\s*= "(.*)",$/\1/p' {} + | sort
}

# modules_from DIR: the modules that were built from DIR, a path in the checkout.
modules_from() {
	sed -nE "s|^[^:]*/$1/([^:]*/)?([^:/.]+)\.ko[^:]*:.*|\2|p" "/lib/modules/$(uname -r)/modules.dep"
}

# need_mock_dma: the boot options under which the mock provider has both its devices.
need_mock_dma() {
	[[ $(</proc/cmdline) == *swiotlb=force* ]] || skip_all "needs swiotlb=force and an IOMMU"
}

# Turns the nested KTAP of SUITE into lines of "pass NAME", "fail NAME" and "diag TEXT".
flatten_kunit_results() {
	awk -v suite="$1" '
		/^    1\.\.[0-9]+$/ { planned = substr($1, 4) + 0 }
		/^    (not )?ok [0-9]+ / {
			passed = $1 == "ok" && !/# SKIP/
			sub(/^ *(not )?ok [0-9]+ /, "")
			if (!passed)
				printf "%s", notes
			print (passed ? "pass" : "fail"), suite "." $0
			notes = ""; cases++; failures += !passed
			next
		}
		/^ok 1 / && !/# SKIP/ { suite_passed = 1 }
		!/KTAP version|# Subtest|^ *1\.\./ { notes = notes "diag " $0 "\n" }
		END {
			if (!cases || cases != planned || (!suite_passed && !failures))
				printf "%sfail %s ends well, with all its cases\n", notes, suite
		}' "/sys/kernel/debug/kunit/$1/results"
}

# run_kunit "MODULE..." SOURCE_DIR...: a whole test script, plan included.
run_kunit() {
	local filter=/sys/module/kunit/parameters/filter_glob
	local module suite verdict text old_filter declared foreign results=$SCRATCH/results
	[ -e $filter ] || skip_all "needs a kernel with KUnit"
	old_filter=$(<$filter)
	defer _set_kunit_filter "${old_filter/(null)/*}"
	_set_kunit_filter '*'

	declared=$(declared_kunit_suites "${@:2}")
	# The kernel's own suites are not ours to count.
	foreign=$(ls /sys/kernel/debug/kunit)
	{
		for module in $1; do
			load_module "$module" >&2 && verdict=pass || verdict=fail
			echo "$verdict $module loads"
		done
		[ -n "$declared" ] || echo "fail the source declares a suite"
		# Results are found by name, so a twin would hide a suite.
		uniq -d <<<"$declared" | sed 's/.*/fail & is declared once/'
		for suite in $({ echo "$declared"; ls /sys/kernel/debug/kunit; } | sort -u); do
			if grep -qxF "$suite" <<<"$foreign" && ! grep -qxF "$suite" <<<"$declared"; then
				continue
			elif [ -e "/sys/kernel/debug/kunit/$suite" ]; then
				flatten_kunit_results "$suite"
			else
				echo "fail $suite is in the source, but reported nothing"
			fi
		done
	} >"$results"

	plan "$(grep -cv '^diag' "$results")"
	while read -r verdict text; do
		"$verdict" "$text"
	done <"$results"
}

_set_kunit_filter() { printf %s "$1" >/sys/module/kunit/parameters/filter_glob; }
