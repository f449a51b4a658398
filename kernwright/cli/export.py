from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from kernwright.cli.models import BATCH_OPTION, MODEL_OPTIONS, read_network
from kernwright.cli.operators import OperatorGroup
from kernwright.cli.variant import chosen_variant, config_option, device_info, device_option
from kernwright.core.problem import Problem
from kernwright.export.folder import write_export
from kernwright.export.package import Package, identifiers, name_from


class _ExportTargets(OperatorGroup):
    target = "OPERATOR|MODEL.onnx"

    def model_command(self, spelled: str) -> click.Command:
        description = f"Write a whole model, weights included.\n\n\b\nExample:\n  kernwright export {spelled} -o out"
        params = [*MODEL_OPTIONS, BATCH_OPTION, *(option for option in self.shared if option.name != "config")]
        return click.Command(spelled, callback=partial(_export_model, Path(spelled)), params=params, help=description)


@click.command(cls=_ExportTargets)
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder.")
@click.option("--name", help="Names libNAME.a, NAME.h and the functions.  [default: the target's]")
@device_option
@config_option
def export(problem: Problem, output: Path, name: str | None, device: str | None, config: Sequence[str]) -> None:
    """Write an operator's or an ONNX model's kernels, a manifest and a C library.

    The kernels are those of the tuned variant if there is one. `make -C DIR` builds libNAME.a and a demo. An
    OpenGL ES or Vulkan device gets the shaders and the manifest.

    \b
    Examples:
      kernwright export model.onnx -o model
      kernwright export gemm --a 64x1280 --b 1280x1000 --constant b --name classifier -o classifier
    """
    info = device_info(device)
    choice = chosen_variant(problem, info, config)
    about = {"config_id": problem.config_id, "origin": choice.origin, "config": choice.config}
    if name is None:
        [name] = identifiers([problem.op.name])
    for path in write_export(Package(name, choice.plan, info, about, _in_place(problem)), output):
        click.echo(path)


def _export_model(path: Path, output: Path, name: str | None, device: str | None, **options: Any) -> None:
    network, info = read_network(path, **options), device_info(device)
    program = network.program(info)
    origins = Counter(layer.choice.origin for layer in program.layers)
    summary = ", ".join(f"{count} {origin}" for origin, count in origins.items()) or "none"
    click.echo(f"{path} on {info.key}, {program.layout}; layers: {summary}", err=True)
    names = [*(value.name for value in network.graph.inputs), *network.graph.outputs]
    ends = {buffer.name: own for buffer, own in zip(program.plan.with_role("input", "output"), names, strict=True)}
    about = {"model": path.name, "layout": program.layout, "layers": summary, **ends}
    package = Package(
        name_from(path.stem) if name is None else name, program.plan, info, about, weights=program.weights
    )
    for written in write_export(package, output):
        click.echo(written)


def _in_place(problem: Problem) -> tuple[str, ...]:
    """The inputs that the output may overwrite: those that the operator allows, where they are laid out as it is."""
    return tuple(name for name in problem.op.in_place if problem.inputs.get(name) == problem.output)
