# SPDX-License-Identifier: GPL-2.0
"""Sphinx settings. "make doc" sets $srctree to a kernel source, for its kernel-doc."""

import os
import sys
from pathlib import Path
from typing import Any

TOP = Path(__file__).resolve().parent.parent
LINUX = os.environ.get("srctree")

project = "ibal"
html_show_copyright = False
html_theme_options = {"page_width": "75em"}
highlight_language = "none"
c_id_attributes = ["__user", "__must_check"]

if LINUX:
    sys.path.insert(0, f"{LINUX}/Documentation/sphinx")
    extensions = ["kerneldoc"]
    kerneldoc_srctree = str(TOP)


def add_headers(_app: Any, page: str, source: list[str]) -> None:
    """Gives the C reference a section for each header: as it is, if kernel-doc is not at hand."""
    if page != "c-api":
        return
    headers = [path.name for path in TOP.glob("rust/include/rdma/ibal_*.h")]
    for name in sorted(headers, key=lambda name: (name != "ibal_core.h", name)):
        title = f"``<rdma/{name}>``"
        body = "kernel-doc:: " if LINUX else "literalinclude:: ../"
        source[0] += f"\n{title}\n{'=' * len(title)}\n\n.. {body}rust/include/rdma/{name}\n"


def setup(app: Any) -> None:
    app.connect("source-read", add_headers)
