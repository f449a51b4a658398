from collections.abc import Sequence
from pathlib import Path

import click

from kernwright.cli.operators import operator_group
from kernwright.cli.variant import chosen_variant, config_option, device_info, device_option
from kernwright.core.problem import Problem
from kernwright.export.folder import write_export
from kernwright.export.package import Package, identifiers


@operator_group
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder.")
@click.option("--name", help="Names libNAME.a, NAME.h and the functions.  [default: the operator's]")
@device_option
@config_option
def export(problem: Problem, output: Path, name: str | None, device: str | None, config: Sequence[str]) -> None:
    """Write an operator's kernels, a manifest and a C library.

    The kernels are those of the tuned variant if there is one. `make -C DIR` builds libNAME.a and a demo. An
    OpenGL ES device gets the shaders and the manifest.

    \b
    Example:
      kernwright export gemm --a 64x1280 --b 1280x1000 --constant b --name classifier -o classifier
    """
    info = device_info(device)
    choice = chosen_variant(problem, info, config)
    about = {"config_id": problem.config_id, "origin": choice.origin, "config": choice.config}
    if name is None:
        [name] = identifiers([problem.op.name])
    for path in write_export(Package(name, choice.plan, info, about, _in_place(problem)), output):
        click.echo(path)


def _in_place(problem: Problem) -> tuple[str, ...]:
    """The inputs that the output may overwrite: those that the operator allows, where they are laid out as it is."""
    return tuple(name for name in problem.op.in_place if problem.inputs.get(name) == problem.output)
