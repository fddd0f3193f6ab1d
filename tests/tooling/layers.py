# SPDX-License-Identifier: GPL-2.0
"""Usage: layers.py FILE...

Names each file under rust/ that uses a layer which its own may not, and then fails.
"""

import re
import sys
from pathlib import Path

BASE = {"object", "pool", "sys"}
MAY_USE = {
    "capi": {"mad", "mr", "verbs", "bindings", *BASE},
    "mad": {"verbs", *BASE},
    "mr": {"verbs", *BASE},
    "verbs": {"bindings", *BASE},
    "object": {"sys"},
    "pool": {"sys"},
    # The module macro defines LocalModule in the crate's root.
    "sys": {"bindings", "LocalModule"},
    "bindings": set(),
}


def used_layers(source: str) -> set[str]:
    """The first name of each path from the crate's root, and the kernel's own bindings."""
    code = re.sub(r"//.*", "", source)
    names = set(re.findall(r"\bcrate::(\w+)", code) + re.findall(r"\b(bindings)::", code))
    for group in re.findall(r"\buse crate::\{([^;]*)\};", code):
        while (flat := re.sub(r"\{[^{}]*\}", "", group)) != group:
            group = flat
        names.update(re.findall(r"(?:^|,)\s*(\w+)", group))
    return names


def main() -> int:
    status = 0
    for path in map(Path, sys.argv[1:]):
        layer = Path(path.parts[1]).stem
        for name in sorted(used_layers(path.read_text()) - MAY_USE[layer] - {layer}):
            print(f"{path}: {layer} may not use {name}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
