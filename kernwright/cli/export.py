from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device
from kernwright.backends.discovery import get_device
from kernwright.cli.models import BATCH_OPTION, MODEL_OPTIONS, read_network
from kernwright.cli.operators import OperatorGroup
from kernwright.cli.variant import chosen_variant, config_option, described_device
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import DeviceError, InvalidArgumentError, NotTunedError, UnsupportedError, invalid
from kernwright.core.problem import Problem
from kernwright.export.folder import write_export
from kernwright.export.manifest import basic_device, needs_basic_plan
from kernwright.export.package import Package, Variant, identifiers, name_from
from kernwright.export.packing import needs_packing, packed, stand_in_for
from kernwright.export.safe_default import safe_device
from kernwright.export.target import Target
from kernwright.graph.linking import Program, link
from kernwright.runtime.choice import choose

if TYPE_CHECKING:
    from kernwright.graph.network import Network

_PACK_OPTION = click.Option(
    ["--pack/--no-pack"],
    default=True,
    help="Pack the weights now. Otherwise the library does at each start, and variants share them.  [default: pack]",
)


class _ExportTargets(OperatorGroup):
    target = "OPERATOR|MODEL.onnx"

    def model_command(self, spelled: str) -> click.Command:
        description = f"Write a whole model, weights included.\n\n\b\nExample:\n  kernwright export {spelled} -o out"
        shared = (option for option in self.shared if option.name != "config")
        params = [*MODEL_OPTIONS, BATCH_OPTION, *shared, _PACK_OPTION]
        return click.Command(spelled, callback=partial(_export_model, Path(spelled)), params=params, help=description)


@click.command(cls=_ExportTargets)
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder.")
@click.option("--name", help="Names libNAME.a, NAME.h and the functions.  [default: the target's]")
@click.option(
    "--device",
    "devices",
    multiple=True,
    help="gpu, cpu, vulkan, gles, an index or a part of a name; or FILE.json[:INDEX|:API] from `devices --json`. "
    "Repeat it to get a variant for each.",
)
@click.option("--safe-default", is_flag=True, help="Add a variant for any other device. Several devices imply it.")
@click.option("--strict", is_flag=True, help="Fail unless every kernel is tuned for its device.")
@config_option
def export(
    problem: Problem,
    output: Path,
    name: str | None,
    devices: Sequence[str],
    safe_default: bool,
    strict: bool,
    config: Sequence[str],
) -> None:
    """Write an operator's or an ONNX model's kernels, a manifest and a C library.

    The kernels are those of the tuned variant if there is one. `make -C DIR` builds libNAME.a and a demo, and so
    does CMake.

    \b
    Examples:
      kernwright export model.onnx -o model
      kernwright export model.onnx --device mali.json --device adreno.json --strict -o model
      kernwright export gemm --a 64x1280 --b 1280x1000 --constant b --name classifier -o classifier
    """
    if strict and config:
        raise InvalidArgumentError("--strict takes the tuned config, so it cannot be given with --config")
    targets = _targets(devices)
    variants = [_operator_variant(problem, target, strict, config) for target in targets]
    first, basic = variants[0], None
    if safe_default or len(targets) > 1:
        variants.append(_operator_variant(problem, Target(safe_device(first.device.api))))
    if needs_basic_plan(first.plan, first.device):
        basic = Variant(choose(Variants(problem, basic_device(first.device))).plan, first.device)
    if name is None:
        [name] = identifiers([problem.op.name])
    _write(Package(name, tuple(variants), _in_place(problem), basic=basic), output)


def _operator_variant(problem: Problem, target: Target, strict: bool = False, config: Sequence[str] = ()) -> Variant:
    if strict:
        choose(Variants(problem, target.info), strict=True)
    if not config:
        target.settle(problem)
    choice = chosen_variant(problem, target.info, config)
    about = {"config_id": problem.config_id, "origin": choice.origin, "config": choice.config}
    return Variant(choice.plan, target.info, about)


def _export_model(
    path: Path,
    output: Path,
    name: str | None,
    devices: Sequence[str],
    safe_default: bool,
    strict: bool,
    pack: bool,
    **options: Any,
) -> None:
    network, targets = read_network(path, **options), _targets(devices)
    programs = {target: _program(network, target, strict) for target in targets}
    first, device, basic = programs[targets[0]], targets[0].info, None
    # In the first variant's layout, the others have some of the same weights.
    schedule = network.schedules[first.layout]
    if safe_default or len(targets) > 1:
        safe = Target(safe_device(device.api))
        programs[safe] = link(schedule, safe.info)
    if needs_basic_plan(first.plan, device):
        program = link(schedule, basic_device(device))
        basic = Variant(program.plan, device, weights=program.weights)
    ends, variants = _end_buffers(network, first), []
    for target, program in programs.items():
        variant = _model_variant(path, program, target.info, ends)
        variants.append(_packed(variant, target.attached) if pack else variant)
    outputs = {ends[buffer.name]: buffer.name for buffer in first.plan.with_role("output")}
    lengths = {outputs[own]: (length.axis, outputs[length.output]) for own, length in network.graph.lengths.items()}
    name = name_from(path.stem, device.api) if name is None else name
    _write(Package(name, tuple(variants), lengths=lengths, basic=basic), output)


def _targets(devices: Sequence[str]) -> list[Target]:
    targets = [Target(described_device(own) or get_device(own)) for own in devices] or [Target(get_device())]
    infos = [target.info for target in targets]
    if len({info.api for info in infos}) > 1:
        keys = [info.key for info in infos]
        raise invalid("the list of devices", keys, "devices of one API; export a library for each API")
    if repeated := [key for key, count in Counter((own.name, own.model) for own in infos).items() if count > 1]:
        raise invalid("device", " ".join(repeated[0]).strip(), "each device only once")
    return targets


def _program(network: "Network", target: Target, strict: bool) -> Program:
    program = network.program(target.info)
    if strict:
        _check_tuned(program, target.info)
    while not target.takes(program):
        program = network.program(target.info)
    return program


def _check_tuned(program: Program, device: DeviceInfo) -> None:
    # A layer with an empty output runs no kernel, so tuning leaves no record of it.
    if untuned := [own for own in program.layers if own.choice.origin != "tuned" and own.launches]:
        raise NotTunedError(
            f"{len(untuned)} of {len(program.layers)} layers are not tuned on {device.key}, such as "
            f"{untuned[0].step.name!r} ({untuned[0].choice.origin}); tune the model, or drop --strict"
        )


def _end_buffers(network: "Network", program: Program) -> dict[str, str]:
    """The model's name for each input and output buffer."""
    names = [*(value.name for value in network.graph.inputs), *network.graph.outputs]
    return {buffer.name: own for buffer, own in zip(program.plan.with_role("input", "output"), names, strict=True)}


def _model_variant(path: Path, program: Program, device: DeviceInfo, ends: dict[str, str]) -> Variant:
    origins = Counter(layer.choice.origin for layer in program.layers)
    summary = ", ".join(f"{count} {origin}" for origin, count in origins.items()) or "none"
    click.echo(f"{path} on {device.key}, {program.layout}; layers: {summary}", err=True)
    about = {"model": path.name, "layout": program.layout, "layers": summary, **ends}
    return Variant(program.plan, device, about, program.weights)


def _packed(variant: Variant, attached: Device | None) -> Variant:
    if not needs_packing(variant):
        return variant
    try:
        return packed(variant, attached or stand_in_for(variant))
    except (DeviceError, UnsupportedError) as error:
        reason = str(error).partition("\n")[0]
        click.echo(f"The library will pack the weights for {variant.device.key} when it starts: {reason}", err=True)
        return variant


def _write(package: Package, folder: Path) -> None:
    for path in write_export(package, folder):
        click.echo(path)


def _in_place(problem: Problem) -> tuple[str, ...]:
    """The inputs that the output may overwrite: those that the operator allows, where they are laid out as it is."""
    return tuple(name for name in problem.op.in_place if problem.inputs.get(name) == problem.output)
