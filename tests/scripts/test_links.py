"""The manual's length, its relative links and anchors, and the pages that the code names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.every_case
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^):\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_manual_is_under_18000_words():
    manual = [page for page in PAGES if page.name != "CHANGELOG.md"]
    assert sum(len(page.read_text().split()) for page in manual) < 18_000


def test_pages_that_the_code_names_exist():
    sources = [ROOT / "run"]
    for folder in ["formats", "kernels", "reshard", "train"]:
        sources += (ROOT / folder).rglob("*.[ch]")
    named = {
        (str(source.relative_to(ROOT)), name)
        for source in sources
        for name in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text())
    }
    assert named
    assert sorted(pair for pair in named if not (ROOT / pair[1]).exists()) == []
