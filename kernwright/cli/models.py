"""The options with which commands take an ONNX model."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kernwright.api.spelling import parse_tensor
from kernwright.core.errors import invalid
from kernwright.core.model_formats import MODEL_SUFFIXES

if TYPE_CHECKING:
    from kernwright.backends.device import Device
    from kernwright.graph.model import Model
    from kernwright.graph.network import Network
    from kernwright.graph.onnx_import import OnnxSource, Shapes

MODEL_OPTIONS = (
    click.Option(["--shape", "shapes"], multiple=True, metavar="NAME=SHAPE", help="An input's dynamic dimensions."),
    click.Option(["--dtype"], metavar="f32|f16", help="Convert all but the model's inputs and outputs."),
    click.Option(["--layout"], metavar="nchw|nhwc", help="The layout between the layers.  [default: by tuning]"),
    click.Option(
        ["--arithmetic"], default="f32", metavar="f32|f16", help="Let products of halves be computed in halves."
    ),
    click.Option(["--keep-f32"], multiple=True, metavar="LAYER", help="A layer that stays in f32. * matches any text."),
    click.Option(
        ["--outputs"], multiple=True, metavar="TENSOR", help="A tensor to return in place of the model's own."
    ),
)
BATCH_OPTION = click.Option(["--batch"], type=click.IntRange(1), metavar="N", help="A dynamic batch.  [default: 1]")


def is_model(spelled: str) -> bool:
    return spelled.lower().endswith(MODEL_SUFFIXES)


def read_network(
    path: Path, shapes: Sequence[str], outputs: Sequence[str], batch: int | None = None, **options: Any
) -> "Network":
    """It takes the values of MODEL_OPTIONS and BATCH_OPTION."""
    from kernwright.graph.network import Network, Options

    source, known = _opened(path, shapes, outputs, batch)
    return Network(source.graph(known), Options.checked(**options))


def load_model(
    path: Path, device: "Device", shapes: Sequence[str], outputs: Sequence[str], batch: int | None, **options: Any
) -> "Model":
    """As `read_network`, and builds its kernels."""
    from kernwright.graph.model import Model
    from kernwright.graph.network import Options

    return Model(*_opened(path, shapes, outputs, batch), Options.checked(**options), device)


def _opened(
    path: Path, shapes: Sequence[str], outputs: Sequence[str], batch: int | None
) -> "tuple[OnnxSource, Shapes]":
    from kernwright.graph.network import with_batch
    from kernwright.graph.onnx_import import OnnxSource

    source = OnnxSource(path, outputs or None)
    given = parse_shapes(shapes, source.inputs)
    return source, given if batch is None else with_batch(source, given, batch)


def parse_shapes(settings: Sequence[str], names: Collection[str]) -> dict[str, tuple[int, ...]]:
    texts = by_input("--shape", settings, names)
    return {name: parse_tensor(f"the input {name!r}", text, "f32").shape for name, text in texts.items()}


def by_input(option: str, settings: Sequence[str], names: Collection[str]) -> dict[str, str]:
    """Splits each NAME=VALUE. Either side may have a = in it, and a model with one input needs no name."""
    values = {}
    for setting in settings:
        if matches := [name for name in names if setting.startswith(f"{name}=")]:
            name = max(matches, key=len)
            value = setting[len(name) + 1 :]
        elif len(names) == 1 and "=" not in setting:
            [name], value = names, setting
        else:
            raise invalid(option, setting, f"NAME=..., with one of the model's inputs: {', '.join(map(repr, names))}")
        if name in values:
            raise invalid(option, setting, f"the input {name!r} only once")
        values[name] = value
    return values
