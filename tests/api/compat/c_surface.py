# SPDX-License-Identifier: GPL-2.0
"""The public items of a C header, each as a pin of c/pins.h. What it cannot read is an error."""

import re
from collections.abc import Iterator
from pathlib import Path


def unnamed(declarator: str) -> str:
    """Drops the names of parameters."""
    return re.sub(r"(?: |(?<=\*))\w+(?=[,)])", "", declarator)


def split(declaration: str) -> tuple[str, str]:
    """The name that is declared, and its type."""
    parts = re.fullmatch(r"([\w *]+?(?: \(\*|\(\*)?) ?\b(\w+)(\)\(.*|\(.*|\[\w+\]|)", declaration)
    if not parts:
        raise ValueError(f"cannot read '{declaration}'")
    return parts[2], parts[1] + unnamed(parts[3])


def macro_pin(name: str, rest: str) -> str:
    """A bare name stands for any use of it."""
    if re.fullmatch(r"\s+\d\w*", rest):
        return f"VALUE({name}, {rest.strip()});"
    if re.fullmatch(r"\s+\w+", rest):
        return f"ALIAS({name}, {rest.strip()});"
    return name


def statement_pins(statement: str) -> Iterator[str]:
    if opaque := re.fullmatch(r"(?:struct|enum) (\w+)", statement):
        if opaque[1].startswith("ibal_"):
            yield opaque[1]
    elif enum := re.fullmatch(r"(enum \w+) \{(.*), \}", statement):
        yield f"DEFINED({enum[1]});"
        for constant in enum[2].split(","):
            name, value = constant.split(" = ")
            yield f"VALUE({name.strip()}, {value});"
    elif private := re.fullmatch(r"(struct \w+) \{ \}", statement):
        yield f"DEFINED({private[1]});"
    elif record := re.fullmatch(r"((?:struct|union) \w+) \{(.*); \}", statement):
        for field in record[2].split(";"):
            yield "FIELD({}, {}, {});".format(record[1], *split(field.strip()))
    else:
        yield "FUNCTION({}, {});".format(*split(statement))


def pins(header: Path) -> Iterator[str]:
    yield f"#include <rdma/{header.name}>"
    text = re.sub(r"/\* private:[^}]*", "", header.read_text())
    text = re.sub(r"/\*.*?\*/|\\\n", "", text, flags=re.S)
    for name, rest in re.findall(r"^#define (\w+)(.+)", text, flags=re.M):
        if not (name + rest).startswith("_RDMA_"):
            yield macro_pin(name, rest)
    text = " ".join(re.sub(r"^#.*", "", text, flags=re.M).split())
    *statements, rest = re.split(r";(?![^{}]*\})", text)
    if rest.strip():
        raise ValueError(f"cannot read '{rest}'")
    for statement in statements:
        yield from statement_pins(statement.strip())
