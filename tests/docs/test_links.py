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
    missing = set()
    for path in [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.*"), ROOT / "Makefile"]:
        names = re.findall(r"(?<![\w/])docs/[\w/-]+\.md", path.read_text("utf-8"))
        missing.update((path.name, name) for name in names if not (ROOT / name).exists())
    assert not missing
