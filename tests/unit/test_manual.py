"""The manual's figures are those of results/, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_figures_are_those_of_the_saved_results():
    figures = runpy.run_path(str(ROOT / "tools" / "figures.py"))
    pages = figures["pages"]()
    for path, text in pages.items():
        assert path.read_text("utf-8") == text, "run python tools/figures.py"
    assert set(re.findall(r"<!-- figures: (\w+) -->", "".join(pages.values()))) == set(figures["BLOCKS"])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
