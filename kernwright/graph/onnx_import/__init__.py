"""Reads an ONNX model into a Graph. Fusion, layouts and memory are left to the planner."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from kernwright.core.errors import KernwrightError, invalid
from kernwright.graph.ir import Graph

__all__ = ["read_onnx"]


def read_onnx(path: str | os.PathLike[str], shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """`shapes` sets the dynamic dimensions of inputs, by the inputs' names. A dynamic batch is otherwise 1."""
    if not isinstance(path, str | os.PathLike):
        raise invalid("path", type(path), "the path of an .onnx file")
    if find_spec("onnx") is None:
        raise KernwrightError("reading a model needs the onnx package: pip install 'kernwright[onnx]'")
    from kernwright.graph.onnx_import.conversion import convert
    from kernwright.graph.onnx_import.file import read_model

    return convert(read_model(Path(path)), shapes)
