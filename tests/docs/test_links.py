import re

import pytest

from tests.support.manual import PAGES, ROOT, name_of


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [name for name in map(name_of, PAGES[1:]) if f"(docs/{name})" not in readme] == []


def test_the_source_names_only_pages_that_exist():
    folders = ("src", "native", "web/runtime/src", "examples", "tests/support")
    suffixes = (".py", ".h", ".c", ".cpp", ".js", ".ts", ".wgsl")
    paths = [path for one in folders for path in (ROOT / one).rglob("*") if path.suffix in suffixes]
    named = {
        (path.name, page)
        for path in {*paths, *ROOT.glob("examples/*.*"), ROOT / "Makefile"}
        for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", path.read_text("utf-8"))
    }
    assert named
    assert {(file, page) for file, page in named if not (ROOT / page).exists()} == set()
