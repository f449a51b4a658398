"""Collects a Graph's nodes. What depends on constants alone is computed here and now."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.api.describing import describe
from kernwright.core.dtypes import DType, HostArray
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.core.tensor import TensorSpec
from kernwright.graph.ir import Node, Value
from kernwright.graph.onnx_import.model import OnnxGraph, OnnxNode

#: Folding may make this many bytes, and a few copies of the weights: a small file cannot ask for all memory.
_FOLDING_BYTES = 2**30
_COPIES_OF_WEIGHTS = 4
#: Operators whose work is in proportion to their tensors, so that the limit on bytes also bounds the time to fold them.
_CHEAP = ("elementwise", "pad", "reduce_mean", "softmax")


class Builder:
    def __init__(self, model: OnnxGraph) -> None:
        self.opset = model.opset
        self.step: OnnxNode
        #: By their outputs.
        self.nodes: dict[Value, Node] = {}
        self._fresh: list[Value] = []
        self._room = _FOLDING_BYTES + _COPIES_OF_WEIGHTS * sum(array.nbytes for array in model.weights.values())

    def begin(self, step: OnnxNode) -> None:
        self.step, self._fresh = step, []

    def named(self, value: Value, name: str) -> Value:
        """Gives a result of the current step the model's name for it."""
        if value not in self._fresh:
            return value
        renamed = replace(value, name=name)
        if value in self.nodes:
            self.nodes[renamed] = replace(self.nodes.pop(value), output=renamed)
        return renamed

    def _value(self, shape: Sequence[int], dtype: DType, data: HostArray | None = None) -> Value:
        self._fresh.append(Value(f"{self.step.name}:{len(self._fresh)}", tuple(shape), dtype, data))
        return self._fresh[-1]

    def _node(self, op: str, inputs: dict[str, Value], spec: TensorSpec, params: dict[str, Any]) -> Value:
        output = self._value(spec.shape, spec.dtype)
        self.nodes[output] = Node(self.step.name, op, inputs, output, params)
        return output

    def constant(self, data: Any, dtype: Any = None) -> Value:
        array = np.asarray(data, dtype, order="C")
        return self._value(array.shape, array.dtype, array)

    def fold(self, shape: Sequence[int], dtype: Any, compute: Callable[[], Any]) -> Value:
        """Computes a constant, if one of this size is within the limit."""
        spec = TensorSpec(shape, dtype)
        if spec.nbytes > self._room:
            raise UnsupportedError(f"a constant of shape {spec.shape} is too large: folding may make 1 GiB in all")
        self._room -= spec.nbytes
        with np.errstate(all="ignore"):
            return self.constant(compute(), dtype)

    def call(self, op: str, inputs: dict[str, Value | None], **params: Any) -> Value:
        """Adds a call of a registered operator, which validates it and gives the output's shape."""
        given = {name: value for name, value in inputs.items() if value is not None}
        specs = {name: TensorSpec(value.shape, value.dtype) for name, value in given.items()}
        problem = describe(op, **specs, **params)
        arrays = {name: value.data for name, value in given.items() if value.data is not None}
        if op in _CHEAP and len(arrays) == len(given):
            return self.fold(problem.output.shape, problem.output.dtype, lambda: problem.op.reference(problem, arrays))
        return self._node(op, given, problem.output, params)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        spec = TensorSpec(shape, x.dtype)
        if spec.size != math.prod(x.shape):
            raise invalid("the new shape", spec.shape, f"as many elements as in {x.shape}")
        if x in self.nodes and self.nodes[x].op == "reshape":
            x = self.nodes[x].inputs["x"]
        if spec.shape == x.shape:
            return x
        if x.data is not None:
            return self.constant(x.data.reshape(spec.shape))
        return self._node("reshape", {"x": x}, spec, {})

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        if sorted(axes) != list(range(len(x.shape))):
            raise invalid("perm", axes, f"each axis of {x.shape} once")
        shape = [x.shape[axis] for axis in axes]
        moved = [axis for axis in axes if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if (data := x.data) is not None:
            return self.fold(shape, x.dtype, lambda: data.transpose(axes))
        return self.call("transpose", {"x": x}, axes=tuple(axes))

    def slice(self, x: Value, ranges: dict[int, range]) -> Value:
        """Keeps the given indices of some axes."""
        kept = [ranges.get(axis, range(extent)) for axis, extent in enumerate(x.shape)]
        shape = tuple(map(len, kept))
        if kept == list(map(range, x.shape)):
            return x
        if 0 in shape:
            return self.constant(np.empty(shape, x.dtype))
        parts = [_as_slice(indices, extent) for indices, extent in zip(kept, x.shape, strict=True)]
        if (data := x.data) is not None:
            return self.fold(shape, x.dtype, lambda: data[tuple(slice(*part) for part in parts)])
        starts, stops, steps = zip(*parts, strict=True)
        return self.call("slice", {"x": x}, starts=starts, stops=stops, steps=steps)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        first = parts[0]
        if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :], part.dtype) for part in parts}) > 1:
            found = [part.shape for part in parts]
            raise invalid("the shapes of the inputs", found, f"one type, and a difference along axis {axis} alone")
        shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
        parts = [part for part in parts if part.shape[axis]] or [first]
        if len(parts) == 1:
            return parts[0]
        if len(arrays := [part.data for part in parts if part.data is not None]) == len(parts):
            return self.fold(shape, first.dtype, lambda: np.concatenate(arrays, axis))
        inputs = {f"x{index}": part for index, part in enumerate(parts)}
        return self._node("concat", inputs, TensorSpec(shape, first.dtype), {"axis": axis})

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if (data := x.data) is not None:
            return self.fold(x.shape, dtype, lambda: data.astype(dtype))
        return self.call("cast", {"x": x}, dtype=dtype.name)


def _as_slice(indices: range, extent: int) -> tuple[int, int, int]:
    """The tightest start, stop and step. A stop of -1 would count from the end."""
    step = indices.step if len(indices) > 1 else 1
    stop = indices[-1] + (1 if step > 0 else -1)
    return indices[0], stop if stop >= 0 else -extent - 1, step
