"""Reads an ONNX model, and makes a Graph of it for each set of shapes. Fusion, layouts and memory are the planner's."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from kernwright.core.dtypes import HostArray
from kernwright.core.errors import InvalidArgumentError, KernwrightError
from kernwright.graph.ir import Graph
from kernwright.graph.onnx_import.conversion import convert, settings_of
from kernwright.graph.onnx_import.custom import custom_operators
from kernwright.graph.onnx_import.inputs import UndecidedError, input_shapes

__all__ = ["OnnxSource", "Shapes", "UndecidedError", "read_onnx"]

Shapes = Mapping[str, Sequence[int]]


class OnnxSource:
    def __init__(self, source: Any, outputs: Any = None, custom_ops: Any = None) -> None:
        """`source` is a path, bytes or a ModelProto. `outputs` names tensors to return in place of the model's own."""
        if find_spec("onnx") is None:
            raise KernwrightError("reading a model needs the onnx package: pip install 'kernwright[onnx]'")
        from kernwright.graph.onnx_import.file import read_model

        self._custom = custom_operators(custom_ops)
        self._model = read_model(source, outputs, self._custom)
        self.inputs = {entry.name: entry for entry in self._model.inputs}
        #: A name may be listed twice.
        self.outputs = self._model.outputs
        #: The inputs whose values decide shapes.
        self.settings = settings_of(self._model, self._custom)

    def shapes(self, given: Shapes | None) -> dict[str, tuple[int, ...]]:
        """Those of all inputs. A fault that no shapes would cure is reported before a fault in them."""
        try:
            return input_shapes(self._model.inputs, given)
        except InvalidArgumentError:
            self.graph(given)
            raise

    def graph(self, shapes: Shapes | None = None, settings: Mapping[str, HostArray] | None = None) -> Graph:
        """`shapes` sets the dynamic dimensions of inputs, by the inputs' names. A dynamic batch is otherwise 1."""
        return convert(self._model, shapes, settings or {}, self._custom)


def read_onnx(source: Any, shapes: Shapes | None = None) -> Graph:
    return OnnxSource(source).graph(shapes)
