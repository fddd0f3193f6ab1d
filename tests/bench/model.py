# SPDX-License-Identifier: GPL-2.0
"""What a case is, and where the cases are found."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol


class Boot(Enum):
    """The two guests. In the first, a nanosecond is one instruction."""

    COUNT = "count"
    WALL = "wall"


class Unit(Enum):
    """What a case's ratio is of. A case in instructions is also timed by the wall clock."""

    INSTRUCTIONS = "instructions"
    NANOSECONDS = "ns"
    BYTES = "bytes"


class Sample(NamedTuple):
    """The cost of one operation and, where of interest, the stack's depth or what else it took."""

    cost: float
    stack_bytes: int = 0
    remark: str = ""


Sampler = Callable[[], Sample]


class Probe(Protocol):
    """One side of a comparison. Equal probes in a case are set up and sampled once."""

    def open(self, boot: Boot) -> AbstractContextManager[Sampler]: ...


Pairs = dict[str, tuple[Probe, Probe]]
LANGUAGES = ("c", "rust")
CONTROL = "control"


def in_both(pair: Callable[[str], tuple[Probe, Probe]]) -> Pairs:
    return {language: pair(language) for language in LANGUAGES}


@dataclass(frozen=True)
class Case:
    """One row.

    `pairs` gives (ours, baseline) for each language. A pair named CONTROL is
    measured among them and shown, but not judged. `rounds` limits the samples.
    """

    name: str
    pairs: Pairs
    target: float | None = None
    unit: Unit = Unit.INSTRUCTIONS
    rounds: int = 41

    @property
    def boots(self) -> list[Boot]:
        """The first is the one that the ratio comes from."""
        return {
            Unit.INSTRUCTIONS: [Boot.COUNT, Boot.WALL],
            Unit.NANOSECONDS: [Boot.WALL],
            Unit.BYTES: [Boot.WALL],
        }[self.unit]


def all_cases() -> list[Case]:
    """The CASES of each file in cases/."""
    areas = sorted((Path(__file__).parent / "cases").glob("*.py"))
    return [case for area in areas for case in importlib.import_module(f"cases.{area.stem}").CASES]
