import math
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from kernwright.backends.device import Device, host_array
from kernwright.backends.discovery import get_device
from kernwright.cli.db import announce
from kernwright.cli.models import BATCH_OPTION, MODEL_OPTIONS, by_input, parse_shapes
from kernwright.cli.output import json_option, print_json, print_table
from kernwright.core.dtypes import HostArray, short_name
from kernwright.core.errors import DatabaseError, KernwrightError, invalid
from kernwright.core.tensor import shape_text
from kernwright.core.units import duration_text
from kernwright.export.package import identifiers
from kernwright.graph.checking import Verdict, check, named_outputs
from kernwright.graph.inspection import layer_seconds
from kernwright.graph.model import Model
from kernwright.graph.network import Options, with_batch
from kernwright.graph.onnx_import import OnnxSource
from kernwright.graph.tuning import sample_input
from kernwright.report.survey import Survey
from kernwright.report.wording import printable
from kernwright.store.database import Database
from kernwright.store.entries import StoredCeilings, StoredDevice

_LONGEST_FILE_NAME = 100
_Row = dict[str, Any]


@click.command(params=[*MODEL_OPTIONS, BATCH_OPTION])
@click.argument("path", type=click.Path(path_type=Path), metavar="MODEL.onnx")
@click.option("--input", "files", multiple=True, metavar="NAME=FILE.npy", help="An input. It sets dynamic shapes.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="A folder for the outputs.")
@click.option("--device", help="gpu, cpu, gles, an index or a part of a name.")
@click.option("--profile", is_flag=True, help="Time each layer.")
@click.option("--check", "compare", is_flag=True, help="Compare the outputs and each layer with onnxruntime.")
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
    compare: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run an ONNX model with the best known kernels, and write each output as NAME.npy.

    With --profile or --check and no --input, the inputs are random.

    \b
    Example:
      kernwright run model.onnx --input input=x.npy -o outputs --profile
    """
    source = OnnxSource(path, outputs or None)
    declared = source.inputs
    inputs = {name: _read(Path(file).expanduser()) for name, file in by_input("--input", files, declared).items()}
    missing = [name for name in declared if name not in inputs]
    if missing and (files or not (profile or compare)):
        raise click.UsageError(f"Missing --input for {', '.join(map(repr, missing))}.")
    known = {name: array.shape for name, array in inputs.items()} | parse_shapes(shapes, declared)
    known = known if batch is None else with_batch(source, known, batch)
    if wrong := [name for name, array in inputs.items() if array.shape != known[name]]:
        raise invalid(f"the shape of the input {wrong[0]!r}", inputs[wrong[0]].shape, f"{known[wrong[0]]}, as given")
    model = Model(source, known, Options.checked(**options), get_device(device))
    inputs |= {name: sample_input(model.inputs[name], np.random.default_rng(0)) for name in missing}
    results = named_outputs(model, inputs)

    found: dict[str, Any] = {"device": model.device.info.key, "layout": model.layout}
    found["outputs"] = _saved(results, output)
    verdict = check(model, path, inputs) if compare else None
    if verdict:
        found["check"] = _check_fields(verdict)
    if profile:
        found["layers"] = _layers(model, inputs)
    if as_json:
        print_json(found)
    else:
        _print(found)
    if verdict and not verdict.agrees:
        raise KernwrightError(_disagreement(verdict))


def _read(file: Path) -> HostArray:
    """Mapping the file refuses both pickles and a header that promises more than there is."""
    try:
        return host_array(str(file), np.array(np.lib.format.open_memmap(file, "r")))
    except (ValueError, OverflowError) as error:
        raise invalid("--input", str(file), f"a .npy file of numbers, as numpy.save writes it ({error})") from None


def _saved(outputs: Mapping[str, HostArray], folder: Path | None) -> list[_Row]:
    """An output's name may be anything, so only its letters and digits name its file."""
    stems, rows = identifiers(name[:_LONGEST_FILE_NAME] or "output" for name in outputs), []
    for stem, (name, array) in zip(stems, outputs.items(), strict=True):
        file = folder and folder / f"{stem}.npy"
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, array)
        rows.append({"name": name, "shape": array.shape, "dtype": short_name(array.dtype), "file": file and str(file)})
    return rows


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
    """They are measured once, and kept in the database."""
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
    name, error = verdict.first_layer or max(verdict.errors.items(), key=lambda entry: entry[1])
    what = "the first layer that differs from onnxruntime is" if verdict.first_layer else "onnxruntime differs in"
    text = f"{what} {name!r}, by {error:.2g} of its range; the limit is {verdict.tolerance:g}"
    if verdict.first_layer and verdict.in_halves:
        return f"{text}. If f16 is too narrow for it, keep it in f32 with --keep-f32 {shlex.quote(printable(name))}"
    return text


def _print(found: _Row) -> None:
    rows = [
        [printable(row["name"]), shape_text(row["shape"]), row["dtype"], row["file"] or "-"] for row in found["outputs"]
    ]
    print_table(("output", "shape", "type", "file"), rows)
    if layers := found.get("layers"):
        click.echo()
        launches, seconds = (sum(row[key] for row in layers) for key in ("launches", "seconds"))
        print_table(
            ("layer", "operator", "output", ">launches", ">time", ">share", ">of ceiling", "origin"),
            [*map(_layer_cells, layers), ("total", "", "", launches, duration_text(seconds), "100.0%", "", "")],
            f"{found['device']}, {found['layout']}",
        )
    if "check" in found and found["check"]["agrees"]:
        worst = max(found["check"]["errors"].values())
        click.echo(f"\nEvery layer agrees with onnxruntime, and the outputs to {worst:.2g} of their range.")


def _layer_cells(row: _Row) -> tuple[object, ...]:
    ceiling = "-" if row["ceiling_share"] is None else f"{row['ceiling_share']:.0%}"
    layer = printable(row["layer"]), row["operator"], shape_text(row["output"]), row["launches"]
    return *layer, duration_text(row["seconds"]), f"{row['share']:.1%}", ceiling, row["origin"]
