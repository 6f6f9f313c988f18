"""The generated pages are the promise, so the public surface cannot change unnoticed."""

import re
from importlib import metadata
from pathlib import Path

import pytest
import tomllib

import tokenmill
from tokenmill.system import variables
from tools.reference.pages import DOCS, current_files, filled


def test_the_generated_pages_are_current():
    for name, text in current_files().items():
        assert (DOCS / name).read_text("utf-8") == text, f"{name} is stale. Run `make docs`."


def test_a_block_and_its_marks_need_each_other():
    page = "Before\n<!-- generated: a -->\nold\n<!-- end -->\nAfter"
    assert filled(page, {"a": "new"}, "x.md") == page.replace("old", "\nnew\n")
    with pytest.raises(ValueError, match="needs the marks <!-- generated: b -->"):
        filled(page, {"a": "", "b": ""}, "x.md")
    with pytest.raises(ValueError, match="marks the block 'a'"):
        filled(page, {}, "x.md")


def test_every_environment_variable_is_declared_once_and_used():
    declarations = Path(variables.__file__)
    paths = set(Path(tokenmill.__file__).parent.rglob("*.py")) - {declarations}
    source = "".join(path.read_text("utf-8") for path in paths)
    declared = {
        key: one for key, one in vars(variables).items() if isinstance(one, variables.Variable)
    }
    assert re.findall(r"""["']TOKENMILL_\w*["'{]""", source) == []
    assert set(re.findall(r"\bTOKENMILL_\w+", source)) <= {one.name for one in declared.values()}
    assert set(re.findall(r"\bvariables\.([A-Z_]+)\b", source)) == declared.keys()


def test_the_package_shows_nothing_else():
    assert dir(tokenmill) == sorted(tokenmill.__all__)


def test_the_version():
    assert tokenmill.__version__ == metadata.version("tokenmill")


def test_the_changelog_starts_with_this_version():
    project = tomllib.loads((DOCS.parent / "pyproject.toml").read_text("utf-8"))["project"]
    headings = re.findall(r"^## (.*)", (DOCS.parent / "CHANGELOG.md").read_text("utf-8"), re.M)
    assert next(text for text in headings if text != "Unreleased") == project["version"]
