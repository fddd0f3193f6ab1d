# SPDX-License-Identifier: GPL-2.0
"""Usage: missing.py c HEADER_DIRECTORY CONSUMER_DIRECTORY
       missing.py rust RUSTDOC_JSON CONSUMER_DIRECTORY

Prints each public item that the consumer does not pin, as the line to add to it, and fails if
there is one. That the pins still hold is for the compiler to say.
"""

import re
import sys
from pathlib import Path

import c_surface
import rust_surface


def code_of(files: list[Path]) -> str:
    return re.sub(r"//.*?$|/\*.*?\*/", "", "\n".join(map(Path.read_text, files)), flags=re.S | re.M)


def squeeze(text: str) -> str:
    return re.sub(r"\s", "", text)


def missing_in_c(headers: Path, consumer: Path) -> list[tuple[str, str]]:
    code = code_of(sorted(consumer.glob("*.c")))
    pinned, words = squeeze(code), set(re.findall(r"\w+", code))
    return [(header.name, pin) for header in sorted(headers.glob("*.h"))
            for pin in c_surface.pins(header)
            if (pin not in words if pin.isidentifier() else squeeze(pin) not in pinned)]


def missing_in_rust(rustdoc: Path, consumer: Path) -> list[tuple[str, str]]:
    pinned = squeeze(code_of(sorted(consumer.glob("*.rs"))))
    # One line can list several traits.
    pinned += "".join(f"implements!{{{subject}=>{bound}}}"
                      for subject, bounds in re.findall(r"implements!\{(.*?)=>(.*?)\}", pinned)
                      for bound in bounds.split("+"))
    return [pin for pin in rust_surface.Crate(rustdoc).pins() if squeeze(pin[1]) not in pinned]


def main() -> int:
    find = {"c": missing_in_c, "rust": missing_in_rust}[sys.argv[1]]
    missing = find(Path(sys.argv[2]), Path(sys.argv[3]))
    for source, pin in missing:
        print(f"{source}: {pin}")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
