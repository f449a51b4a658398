"""The manual's figures are those of results/, its links lead somewhere, and its lists are complete."""

import random
import re
import runpy
from dataclasses import replace
from pathlib import Path

import click
import pytest

from kernwright.bench.suites import SUITES
from kernwright.cli import main
from kernwright.core.device_info import Feature
from kernwright.operators import ALL_OPERATORS
from tests.examples import CPU, GPU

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


def text_of(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_every_command_option_and_suite_is_described():
    context, manual = click.Context(main), "".join(page.read_text("utf-8") for page in PAGES)
    commands = [main.get_command(context, name) for name in main.list_commands(context)]
    names = [*(command.name for command in commands), *SUITES]
    assert [name for name in names if f"`{name}`" not in text_of("command-line")] == []
    options = [own for command in commands for own in getattr(command, "shared", command.params)]
    flags = [option.opts for option in options if isinstance(option, click.Option)]
    assert [spellings for spellings in flags if not any(flag in manual for flag in spellings)] == []


def test_every_algorithm_is_described():
    pick, names = random.Random(0).choice, set()
    devices = CPU, replace(GPU, features=tuple(map(str, Feature)))
    for op in list(ALL_OPERATORS.values()) * 20:
        problem = op.problem(**op.example(lambda values: pick(list(values))))
        names.update(algorithm.name for device in devices for algorithm in op.algorithms(problem, device))
    families = {re.sub(r"^(paired|gated|winograd\d)_.*", r"\1_…", name) for name in names}
    assert {name for name in families if f"`{name}`" not in text_of("architecture")} == set()
