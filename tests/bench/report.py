# SPDX-License-Identifier: GPL-2.0
"""Usage: report.py plan count|wall [PATTERN]... | table DIR TSV [PATTERN]...

Lists the cases that a boot has to run, or turns the boots' samples into the table.
"""

import json
import sys
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median, quantiles

from model import CONTROL, LANGUAGES, Boot, Case, Sample, Unit, all_cases

HEADINGS = ["case", "unit", "C", "Rust", "baseline", "ratio", "target", "result",
            "wall ns", "baseline", "wall ratio (quartiles)"]
TEXT_COLUMNS = (0, 1, 7, 10)


@dataclass(frozen=True)
class Paired:
    """The samples of ours and of its baseline, round by round."""

    ours: list[Sample]
    baseline: list[Sample]

    @property
    def ours_cost(self) -> float:
        return median(sample.cost for sample in self.ours)

    @property
    def baseline_cost(self) -> float:
        return median(sample.cost for sample in self.baseline)

    @property
    def ratios(self) -> list[float]:
        return [ours.cost / baseline.cost for ours, baseline in zip(self.ours, self.baseline)]

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    def spread(self) -> str:
        if len(self.ratios) < 2:
            return f"{self.ratio:.3f}"
        low, _, high = quantiles(self.ratios, method="inclusive")
        return f"{self.ratio:.3f} ({low:.2f}-{high:.2f})"


Results = dict[str, Paired]


def chosen(patterns: list[str]) -> list[Case]:
    cases = all_cases()
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            names = " ".join(case.name for case in cases)
            sys.exit(f"error: no case '{pattern}'; choose from: {names}")
    return [case for case in cases
            if any(fnmatchcase(case.name, pattern) for pattern in patterns or ["*"])]


def load(path: Path) -> dict[str, Results]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {
        record["case"]: {
            name: Paired(*([Sample(*sample) for sample in side] for side in sides))
            for name, sides in record["pairs"].items()
        }
        for record in map(json.loads, lines)
    }


def worse(results: Results) -> Paired:
    return max((pair for name, pair in results.items() if name != CONTROL),
               key=lambda pair: pair.ratio)


def figure(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 1000 else f"{cost:.1f}"


def row(case: Case, judged: Results, wall: Results) -> list[str]:
    pair = worse(judged)
    cells = [case.name, case.unit.value]
    cells += [figure(judged[name].ours_cost) if name in judged else "-" for name in LANGUAGES]
    cells += [figure(pair.baseline_cost), f"{pair.ratio:.3f}"]
    if case.target is None:
        cells += ["-", "-"]
    else:
        cells += [f"{case.target:g}", "met" if pair.ratio <= case.target else "MISSED"]
    if case.unit is not Unit.BYTES:
        pair = worse(wall)
        cells += [figure(pair.ours_cost), figure(pair.baseline_cost), pair.spread()]
    return cells


def notes(case: Case, judged: Results) -> list[str]:
    def deepest(samples: list[Sample]) -> int:
        return max(sample.stack_bytes for sample in samples)

    lines = []
    for name, pair in judged.items():
        if name == CONTROL:
            lines.append(f"{case.name}: the control's ratio is {pair.spread()}")
        elif deepest(pair.ours):
            lines.append(f"{case.name}, {name}: the deepest stack is {deepest(pair.ours)} bytes, "
                         f"and {deepest(pair.baseline)} in the baseline")
        elif pair.ours[0].remark:
            lines.append(f"{case.name}: {pair.ours[0].remark}; "
                         f"the baseline has {pair.baseline[0].remark}")
    return lines


def print_table(rows: list[list[str]]) -> None:
    rows = [cells + [""] * (len(HEADINGS) - len(cells)) for cells in [HEADINGS, *rows]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for cells in rows:
        print("  ".join(cell.ljust(width) if index in TEXT_COLUMNS else cell.rjust(width)
                        for index, (cell, width) in enumerate(zip(cells, widths))).rstrip())


def report(directory: Path, tsv: Path, cases: list[Case]) -> int:
    """Returns the exit status: a case without samples fails, and a missed target does not."""
    boots = {boot: load(directory / f"{boot.value}.json") for boot in Boot}
    rows, remarks, records = [], [], ["case\tunit\tours\tbaseline\tratio"]
    status = 0
    for case in cases:
        if any(case.name not in boots[boot] for boot in case.boots):
            rows.append([case.name, case.unit.value, *"-----", "FAILED"])
            status = 1
            continue
        judged = boots[case.boots[0]][case.name]
        rows.append(row(case, judged, boots[Boot.WALL][case.name]))
        remarks += notes(case, judged)
        pair = worse(judged)
        records.append(f"{case.name}\t{case.unit.value}\t{pair.ours_cost:.1f}\t"
                       f"{pair.baseline_cost:.1f}\t{pair.ratio:.4f}")
    print_table(rows)
    print("", *remarks, f"The ratios are of the worse language, and are also in {tsv}.", sep="\n")
    tsv.write_text("".join(f"{record}\n" for record in records))
    return status


def main() -> int:
    match sys.argv[1:]:
        case ["plan", boot, *patterns]:
            print(*(case.name for case in chosen(patterns) if Boot(boot) in case.boots))
            return 0
        case ["table", directory, tsv, *patterns]:
            return report(Path(directory), Path(tsv), chosen(patterns))
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())
