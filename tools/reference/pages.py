"""Puts generated blocks into the pages under docs/.

A page marks each block's place, and all text outside the marks is written by hand:

    <!-- generated: NAME -->
    <!-- end -->
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from tokenmill.catalog.schema import json_schema
from tools.reference import commands, options, python_names, routes

DOCS = Path(__file__).parents[2] / "docs"

_BLOCK = re.compile(r"<!-- generated: (.+?) -->\n.*?<!-- end -->", re.DOTALL)
_PAGES = {
    "command-line.md": commands.blocks,
    "options.md": options.blocks,
    "routes.md": routes.blocks,
    "compatibility.md": python_names.blocks,
}


def current_files() -> dict[str, str]:
    """The text that each generated file should have, by its name."""
    files = {
        name: filled((DOCS / name).read_text("utf-8"), blocks(), name)
        for name, blocks in _PAGES.items()
    }
    return files | {"model-file.schema.json": json.dumps(json_schema(), indent=2) + "\n"}


def filled(page: str, blocks: Mapping[str, str], name: str) -> str:
    """Every block needs a place, so that a new command or API cannot go undocumented."""
    marked = set(_BLOCK.findall(page))
    if missing := sorted(blocks.keys() - marked):
        raise ValueError(f"{name} needs the marks <!-- generated: {missing[0]} --> <!-- end -->.")
    if unknown := sorted(marked - blocks.keys()):
        raise ValueError(f"{name} marks the block {unknown[0]!r}, which the code no longer has.")
    return _BLOCK.sub(
        lambda mark: f"<!-- generated: {mark[1]} -->\n\n{blocks[mark[1]]}\n\n<!-- end -->", page
    )
