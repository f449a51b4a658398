"""Every example in a help text or on the command line's pages is understood."""

import re
import shlex
from pathlib import Path

import click
import pytest

from kernwright.bench.workloads import built_in_workloads, load_workload
from kernwright.cli import main
from kernwright.cli import tune as tune_module
from kernwright.cli.operators import OperatorGroup
from tests.commands import device_file, run
from tests.examples import GLES, GPU

ROOT = Path(__file__).parents[3]
PAGES = [(ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8") for name in ("command-line", "workloads", "export")]
DOUBLE = """import kernwright
double = kernwright.custom_op(
    "double", "kernel void k(global float *x, global float *y) {}", grid=lambda x: x.size, reference=lambda x: 2 * x
)"""


def command_paths(command=main, path=""):
    yield path
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_paths(command.get_command(context, name), f"{path} {name}")


def examples_in(text):
    lines = re.findall(r"^ *(?:\$ )?kernwright (.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [re.split(r" [>|#] ", line)[0] for line in lines]


def check(line):
    """Runs what needs no device and no model, and only parses the rest."""
    arguments, command, context = shlex.split(line), main, None
    if isinstance(main.get_command(click.Context(main), arguments[0]), OperatorGroup) and ".onnx" not in line:
        run(line if "--device" in line or arguments[0] == "tune" else f"{line} --device board.json")
        return
    while isinstance(command, click.Group):
        context = click.Context(command, context)
        _, command, arguments = command.resolve_command(context, arguments)
    for parameter in command.params:
        if isinstance(parameter.type, click.Path) and parameter.type.exists:
            for argument in arguments:
                Path(Path(argument).name).touch()
    command.make_context(command.name, arguments, context)


@pytest.fixture(autouse=True)
def files_that_examples_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tune_module, "_tune", lambda layers, **options: None)
    device_file(tmp_path / "board.json", GPU, GLES)
    (tmp_path / "my_ops.py").write_text(DOUBLE)
    (tmp_path / "layers.toml").write_text(re.search(r"```toml\n(.*?)```", PAGES[1], re.DOTALL)[1])


def test_every_help_has_an_example_that_works():
    for path in [*command_paths(), *(f"tune {name}" for name in built_in_workloads())]:
        examples = examples_in(run(f"{path} --help").stdout)
        assert examples, path
        for line in examples:
            check(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.partition("\n")[0])
def test_the_examples_of_a_page_work(page):
    assert examples_in(page)
    for line in examples_in(page):
        check(line)


def test_the_workload_page_shows_a_workload_and_lists_those_built_in():
    assert load_workload("layers.toml", [8])
    assert all(f"| `{name}` |" in PAGES[1] for name in built_in_workloads())
