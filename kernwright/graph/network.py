"""A model that has been read and fused. It needs no device yet."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import FLOATS, parse_dtype
from kernwright.core.errors import invalid
from kernwright.graph.ir import Graph
from kernwright.graph.linking import Program, link
from kernwright.graph.onnx_import import read_onnx
from kernwright.graph.passes.fusion import fuse
from kernwright.graph.passes.layouts import remembered
from kernwright.graph.passes.lowering import lower, takes_layout
from kernwright.graph.passes.precision import converted
from kernwright.operators.common.arguments import choice
from kernwright.operators.common.images import LAYOUTS

Shapes = Mapping[str, Sequence[int]]


class Network:
    def __init__(self, graph: Graph, dtype: Any = None, layout: str | None = None) -> None:
        wanted = None if dtype is None else parse_dtype(dtype)
        if wanted is not None and wanted not in FLOATS:
            raise invalid("dtype", dtype, "f32, f16, or None for the model's own")
        self.graph = fuse(graph) if wanted is None else converted(fuse(graph), wanted)
        layouts: Sequence[str] = LAYOUTS if any(map(takes_layout, self.graph.nodes)) else LAYOUTS[:1]
        if layout is not None:
            layouts = (choice("layout", layout, LAYOUTS),)
        #: By layout: all that the network may run in.
        self.schedules = {name: lower(self.graph, name) for name in layouts}

    @staticmethod
    def read(
        path: str | os.PathLike[str], shapes: Shapes | None = None, dtype: Any = None, layout: str | None = None
    ) -> "Network":
        return Network(read_onnx(path, shapes), dtype, layout)

    def program(self, device: DeviceInfo) -> Program:
        """With the layout and the variants that the tuning database now favours."""
        return link(remembered(self.schedules, device), device)


def declared_inputs(path: Path) -> dict[str, tuple[int | str, ...] | None]:
    """The dimensions of a model's inputs, by name. A dynamic one is text, and an unknown rank is None."""
    if find_spec("onnx") is None:
        Network.read(path)  # It says what to install.
    from kernwright.graph.onnx_import.file import read_model

    return {entry.name: entry.dimensions for entry in read_model(path).inputs}


def with_batch(path: Path, shapes: Shapes, batch: int) -> Shapes:
    """Every input's shape, with this batch in those whose first dimension is dynamic."""
    dynamic = [name for name, own in declared_inputs(path).items() if own is None or (own and isinstance(own[0], str))]
    known = {value.name: value.shape for value in read_onnx(path, shapes).inputs}
    if not dynamic and all(shape[:1] != (batch,) for shape in known.values()):
        raise invalid("the batch", batch, "the model's own, which is fixed; export it with a dynamic batch")
    return {name: (batch, *shape[1:]) if name in dynamic else shape for name, shape in known.items()}
