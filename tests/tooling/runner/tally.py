# SPDX-License-Identifier: GPL-2.0
"""Judges a directory of results, and prints the summary of a run.

The file "expected" has a line "suite NAME" or "command NAME" for all that was to
run. Each leaves NAME.status, and NAME.tap (a suite) or NAME.errors (a boot or a build).
"""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

PLAN = re.compile(r"1\.\.(\d+)\s*(#.*)?")
RESULT = re.compile(r"(not )?ok (\d+)\b ?(.*)")
DIRECTIVE = re.compile(r"#\s*(SKIP|TODO|XFAIL|TIMEOUT|ERROR)", re.IGNORECASE)
KSFT_FAIL, KSFT_SKIP = "1", "4"


@dataclass
class Verdict:
    passed: int = 0
    failures: list[str] = field(default_factory=list)


def judge_suite(lines: list[str], status: str) -> Verdict:
    verdict = Verdict()
    plans = [int(plan[1]) for line in lines if (plan := PLAN.fullmatch(line))]
    results = [result for line in lines if (result := RESULT.fullmatch(line))]
    for result in results:
        if result[1] or DIRECTIVE.search(result[3]):
            verdict.failures.append(result[0])
        else:
            verdict.passed += 1

    if status == "hang":
        verdict.failures.append("hang")
    elif status == KSFT_SKIP:
        verdict.failures.append("skipped")
    elif len(plans) != 1 or plans == [0]:
        verdict.failures.append("no plan")
    elif plans[0] != len(results):
        verdict.failures.append(f"planned {plans[0]} results, reported {len(results)}")
    elif [int(result[2]) for result in results] != list(range(1, len(results) + 1)):
        verdict.failures.append("results are out of sequence")
    elif status != "0" and not (status == KSFT_FAIL and verdict.failures):
        verdict.failures.append(f"exit status {status}")
    return verdict


def judge_command(lines: list[str], status: str) -> Verdict:
    if status == "0":
        return Verdict(passed=1)
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return Verdict(failures=errors or [f"exit status {status}"])


def read_lines(path: Path) -> list[str]:
    return path.read_text(errors="replace").split("\n") if path.exists() else []


def main(results: Path) -> int:
    total = Verdict()
    print("== summary")
    for entry in (results / "expected").read_text().splitlines():
        kind, name = entry.split(" ", 1)
        ending = "".join(read_lines(results / f"{name}.status")).split()
        status, seconds = ending or ("", "0")
        if not status:
            verdict = Verdict(failures=["no result"])
        elif kind == "command":
            verdict = judge_command(read_lines(results / f"{name}.errors"), status)
        else:
            verdict = judge_suite(read_lines(results / f"{name}.tap"), status)
        word = "FAIL" if verdict.failures else "ok"
        print(f"{word:4} {name:36} {verdict.passed:4} passed {seconds:>5} s")
        total.passed += verdict.passed
        total.failures += [f"{name}: {failure}" for failure in verdict.failures]

    for failure in total.failures:
        print(f"FAILED {failure}")
    print(f"{total.passed} passed, {len(total.failures)} failed")
    return 0 if total.passed and not total.failures else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
