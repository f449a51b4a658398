import math
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from kernwright.backends.device import Device
from kernwright.backends.discovery import get_device
from kernwright.cli.agent_option import agent_option
from kernwright.cli.arrays import read_inputs, write_outputs
from kernwright.cli.db import announce
from kernwright.cli.models import BATCH_OPTION, MODEL_OPTIONS, parse_shapes
from kernwright.cli.output import json_option, print_json, print_table
from kernwright.core.dtypes import HostArray, short_name
from kernwright.core.errors import DatabaseError, KernwrightError, invalid
from kernwright.core.tensor import shape_text
from kernwright.core.units import duration_text
from kernwright.graph.checking import Verdict, check, named_outputs
from kernwright.graph.inspection import layer_seconds
from kernwright.graph.latency import measure_latency, sample_inputs
from kernwright.graph.model import Model
from kernwright.graph.network import Options, with_batch
from kernwright.graph.onnx_import import OnnxSource
from kernwright.report.survey import Survey
from kernwright.report.wording import count_text, printable
from kernwright.store.database import Database
from kernwright.store.entries import StoredCeilings, StoredDevice

_Row = dict[str, Any]


@click.command(params=[*MODEL_OPTIONS, BATCH_OPTION])
@click.argument("path", type=click.Path(path_type=Path), metavar="MODEL.onnx")
@click.option(
    "--input",
    "files",
    multiple=True,
    metavar="[NAME=]FILE",
    help="An input as .npy, or several by name as .npz. They set dynamic shapes.",
)
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="A folder for the outputs.")
@click.option("--device", help="gpu, cpu, gles, an index or a part of a name.")
@click.option("--profile", is_flag=True, help="Time each layer.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Profile, and list only the N slowest layers.")
@click.option("--check", "compare", is_flag=True, help="Compare the outputs and each layer with onnxruntime.")
@agent_option
@json_option
def run(
    path: Path,
    files: Sequence[str],
    output: Path | None,
    shapes: Sequence[str],
    batch: int | None,
    outputs: Sequence[str],
    device: str | None,
    profile: bool,
    top: int | None,
    compare: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run an ONNX model with the best known kernels, print its latency, and write each output as NAME.npy.

    Without --input and -o, or with --profile or --check, the inputs are random.

    \b
    Example:
      kernwright run model.onnx --input input=x.npy -o outputs --profile
    """
    profile = profile or top is not None
    source = OnnxSource(path, outputs or None)
    declared = source.inputs
    inputs = read_inputs(files, declared)
    missing = [name for name in declared if name not in inputs]
    if missing and (files or (output and not (profile or compare))):
        raise click.UsageError(f"Missing --input for {', '.join(map(repr, missing))}.")
    for name, array in inputs.items():  # Before the model is compiled, which may take a while.
        declared[name].check(array)
    known = {name: array.shape for name, array in inputs.items()} | parse_shapes(shapes, declared)
    known = known if batch is None else with_batch(source, known, batch)
    if wrong := [name for name, array in inputs.items() if array.shape != known[name]]:
        raise invalid(f"the shape of the input {wrong[0]!r}", inputs[wrong[0]].shape, f"{known[wrong[0]]}, as given")
    model = Model(source, known, Options.checked(**options), get_device(device))
    inputs = inputs or sample_inputs(model)
    results = named_outputs(model, inputs)

    found: dict[str, Any] = {"device": model.device.info.key, "layout": model.layout}
    found["outputs"] = _described(results, output)
    found["seconds"], found["runs"] = measure_latency(model, inputs)
    verdict = check(model, path, inputs) if compare else None
    if verdict:
        found["check"] = _check_fields(verdict)
    if profile:
        found["layers"] = _layers(model, inputs)
    if as_json:
        print_json(found)
    else:
        _print(found, top)
    if verdict and not verdict.agrees:
        raise KernwrightError(_disagreement(verdict))


def _described(outputs: Mapping[str, HostArray], folder: Path | None) -> list[_Row]:
    files = {name: str(path) for name, path in write_outputs(outputs, folder).items()} if folder else {}
    return [
        {"name": name, "shape": array.shape, "dtype": short_name(array.dtype), "file": files.get(name)}
        for name, array in outputs.items()
    ]


def _layers(model: Model, inputs: Mapping[str, HostArray]) -> list[_Row]:
    timed, ceilings, rows = layer_seconds(model, inputs), _ceilings(model.device), []
    whole = sum(seconds for _, seconds in timed)
    for layer, seconds in timed:
        problem = layer.step.problem
        least = ceilings and max(
            problem.op.bytes_moved(problem) / ceilings.bandwidth, problem.op.flops(problem) / ceilings.flops
        )
        rows.append(
            {
                "layer": layer.step.name,
                "operator": problem.op.name,
                "output": problem.output.shape,
                "launches": len(layer.launches),
                "seconds": seconds,
                "share": seconds / whole,
                "ceiling_share": least and least / seconds,
                "origin": layer.choice.origin,
                "config_id": problem.config_id,
                "config": layer.choice.config,
            }
        )
    return rows


def _ceilings(device: Device) -> StoredCeilings | None:
    """They are kept in the database."""
    try:
        with Database().writing() as tables:
            tables.put_device(StoredDevice(device.info, time.time()))
        return Survey(Database()).ceilings(device.info.key, announce)
    except DatabaseError as error:
        announce(f"The device's ceilings are not known: {error}")
        return None


def _check_fields(verdict: Verdict) -> _Row:
    return {
        "agrees": verdict.agrees,
        "tolerance": verdict.tolerance,
        "errors": {name: error if math.isfinite(error) else None for name, error in verdict.errors.items()},
        "first_layer": verdict.first_layer and verdict.first_layer[0],
    }


def _disagreement(verdict: Verdict) -> str:
    name, error = verdict.first_layer or max(verdict.wrong_outputs.items(), key=lambda entry: entry[1])
    what = "the first layer that differs from onnxruntime is" if verdict.first_layer else "onnxruntime differs in"
    text = f"{what} {name!r}, by {error:.2g} of its range; the limit is {verdict.tolerance:g}"
    if verdict.first_layer and verdict.in_halves:
        return f"{text}. If f16 is too narrow for it, keep it in f32 with --keep-f32 {shlex.quote(printable(name))}"
    return text


def _print(found: _Row, top: int | None) -> None:
    rows = [
        [printable(row["name"]), shape_text(row["shape"]), row["dtype"], row["file"] or "-"] for row in found["outputs"]
    ]
    print_table(("output", "shape", "type", "file"), rows)
    if layers := found.get("layers"):
        click.echo()
        columns = ("layer", "operator", "output", ">launches", ">time", ">share", ">of ceiling", "origin")
        print_table(columns, _profile_rows(layers, top), printable(f"{found['device']}, {found['layout']}"))
    runs = count_text(found["runs"], "run")
    click.echo(f"\nLatency: {duration_text(found['seconds'])} on {printable(found['device'])}, the median of {runs}.")
    if "check" in found and found["check"]["agrees"]:
        worst = max(found["check"]["errors"].values())
        click.echo(f"Every layer agrees with onnxruntime, and the outputs to {worst:.2g} of their range.")


def _profile_rows(layers: Sequence[_Row], top: int | None) -> list[tuple[object, ...]]:
    ordered = layers if top is None else sorted(layers, key=lambda row: -row["seconds"])
    shown = ordered[:top]
    rest = ordered[len(shown) :]
    others = [_sum_cells(count_text(len(rest), "other"), rest)] if rest else []
    return [*map(_layer_cells, shown), *others, _sum_cells("total", layers)]


def _sum_cells(title: str, layers: Sequence[_Row]) -> tuple[object, ...]:
    launches, seconds, share = (sum(row[key] for row in layers) for key in ("launches", "seconds", "share"))
    return title, "", "", launches, duration_text(seconds), f"{share:.1%}", "", ""


def _layer_cells(row: _Row) -> tuple[object, ...]:
    # Caches and matrix units let a layer pass the ceilings, which are those of main memory and of f32 arithmetic.
    share = row["ceiling_share"]
    ceiling = "-" if share is None else f"{share:.0%}" if share <= 1 else ">100%"
    layer = printable(row["layer"]), row["operator"], shape_text(row["output"]), row["launches"]
    return *layer, duration_text(row["seconds"]), f"{row['share']:.1%}", ceiling, row["origin"]
