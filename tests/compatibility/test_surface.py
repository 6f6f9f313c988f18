"""docs/compatibility.md is the promise. The code may not drop from it, or add to it unnoticed."""

import re
from importlib import metadata
from pathlib import Path

import pytest

import tokenmill
from tests.compatibility.surface import BLOCKS, block

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"


@pytest.mark.parametrize("title", BLOCKS)
def test_the_code_has_exactly_what_the_page_lists(title):
    (listed,) = re.findall(rf"### {title}\n.*?```text\n(.*?)\n```", PAGE.read_text("utf-8"), re.S)
    assert block(title) == listed


def test_the_package_shows_nothing_else():
    assert dir(tokenmill) == sorted(tokenmill.__all__)


def test_the_version():
    assert tokenmill.__version__ == metadata.version("tokenmill")
