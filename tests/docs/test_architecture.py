"""The pages for maintainers name only what the tree has."""

import re
from functools import cache
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "tokenmill"
PAGES = ("architecture.md", "adding-a-family.md", "adding-an-operation.md")
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".js", ".ts", ".wgsl")


def text_of(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def code_spans(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.S)
    return set(re.findall(r"`([^`]+)`", prose))


def is_path(span):
    return "/" in span[1:] or span.endswith(SOURCE_SUFFIXES)


@cache
def source_files():
    folders = (PACKAGE, ROOT / "native", ROOT / "web/runtime/src", ROOT / "tests/support")
    paths = (path for folder in folders for path in folder.rglob("*"))
    return [path for path in paths if path.suffix in SOURCE_SUFFIXES]


@cache
def source_words():
    return set(re.findall(r"\w+", "\n".join(path.read_text("utf-8") for path in source_files())))


def exists(path):
    if "/" not in path:
        return any(file.name == path for file in source_files())
    return any(any(base.glob(path)) for base in (PACKAGE, ROOT))


def documented_layers():
    """The packages of each layer, from the highest."""
    layers = {}
    for number, name in re.findall(r"^\| (\d+) \| `(\w+)` \|", text_of("architecture.md"), re.M):
        layers.setdefault(int(number), set()).add(name)
    return [layers[number] for number in sorted(layers, reverse=True)]


@pytest.mark.parametrize("page", PAGES)
def test_its_paths_exist(page):
    paths = set(filter(is_path, code_spans(page)))
    assert paths
    assert {path for path in paths if not exists(path)} == set()


@pytest.mark.parametrize("page", PAGES)
def test_its_names_are_in_the_source(page):
    names = " ".join(span for span in code_spans(page) if not is_path(span))
    assert set(re.findall(r"\w+", names)) - source_words() == set()


def test_the_layers_are_those_that_the_linter_enforces():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    enforced = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    assert documented_layers() == [set(layer.split(" | ")) for layer in enforced]


def test_every_package_is_described():
    modules = [path.parent for path in PACKAGE.glob("*/__init__.py")] + [*PACKAGE.glob("[!_]*.py")]
    assert set.union(*documented_layers()) == {path.stem for path in modules}


def test_every_native_folder_is_described():
    folders = {f"native/{path.name}/" for path in (ROOT / "native").iterdir() if path.is_dir()}
    assert folders <= code_spans("architecture.md")
