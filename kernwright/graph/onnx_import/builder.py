"""Collects a Graph's nodes. What depends on constants alone is computed here and now, and nothing is computed twice."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from kernwright.core.dtypes import F32, DType
from kernwright.core.epilogue import RESULT
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.core.expression import Expr, constant, evaluate, load, loads_of, rewritten
from kernwright.core.problem import Op
from kernwright.core.tensor import TensorSpec
from kernwright.graph.computes import Operands, compute_node, copy_node, row_map
from kernwright.graph.index_map import IndexMap, certain
from kernwright.graph.ir import Call, Concat, Node, Tensor, Value
from kernwright.graph.onnx_import.converters import Quantized
from kernwright.graph.onnx_import.model import OnnxGraph, OnnxNode
from kernwright.operators import ALL_OPERATORS

#: Folding may make this many bytes, and a few copies of the weights: a small file cannot ask for all memory.
_FOLDING_BYTES = 2**30
_COPIES_OF_WEIGHTS = 4
#: Operators whose work is in proportion to their tensors, so that the limit on bytes also bounds the time to fold them.
_CHEAP = ("pad", "gather", "scatter", "cumsum", "top_k", "resize")
#: Equal constants up to this size are made one, so that what is computed from them is seen to be equal too.
_SMALL_BYTES = 2**16

#: Takes an expression for each input.
Formula = Callable[..., Expr]


class Builder:
    def __init__(self, model: OnnxGraph) -> None:
        self.opset = model.opset
        self.step: OnnxNode
        self.nodes: list[Node] = []
        #: What float tensors were dequantized from. A reader that can use the integers leaves the floats unread.
        self.dequantized: dict[Tensor, Quantized] = {}
        #: For matrices that were dequantized by blocks: the block, and the weights, scales and zero points by column.
        self.blocked: dict[Tensor, tuple[int, Quantized]] = {}
        self._fresh: list[Tensor] = []
        self._made: dict[Hashable, tuple[Value, ...]] = {}
        self._widened: dict[Tensor, Value] = {}
        self._room = _FOLDING_BYTES + _COPIES_OF_WEIGHTS * sum(array.nbytes for array in model.weights.values())

    def begin(self, step: OnnxNode) -> None:
        self.step, self._fresh = step, []

    def name(self, value: Value, name: str) -> None:
        """Gives a result of the current step the model's name for it."""
        if value.tensor in self._fresh and value.map.is_dense and value.map.size == value.tensor.size:
            self._fresh.remove(value.tensor)
            value.tensor.name = name

    def _new(self, shape: Sequence[int], dtype: DType) -> Value:
        value = Value.new(f"{self.step.name}:{len(self._fresh)}", TensorSpec(shape, dtype).shape, dtype)
        self._fresh.append(value.tensor)
        return value

    def _once(self, key: Hashable, make: Callable[[], Node]) -> tuple[Value, ...]:
        if key not in self._made:
            self.nodes.append(make())
            self._made[key] = self.nodes[-1].outputs
        return self._made[key]

    def constant(self, data: Any, dtype: Any = None) -> Value:
        value = Value.constant(f"{self.step.name}:{len(self._fresh)}", data, dtype)
        self._fresh.append(value.tensor)
        if value.data.nbytes > _SMALL_BYTES:
            return value
        return self._made.setdefault((value.shape, value.dtype, value.data.tobytes()), (value,))[0]

    def fold(self, shape: Sequence[int], dtype: Any, compute: Callable[[], Any]) -> Value:
        """Computes a constant, if one of this size is within the limit."""
        if 0 in shape:
            return self.constant(np.empty(shape, dtype))
        self._room -= self._fitting_bytes(shape, dtype)
        with np.errstate(all="ignore"):
            return self.constant(compute(), dtype)

    def _fitting_bytes(self, shape: Sequence[int], dtype: Any) -> int:
        spec = TensorSpec(shape, dtype)
        if spec.nbytes > self._room:
            raise UnsupportedError(f"a constant of shape {spec.shape} is too large: folding may make 1 GiB in all")
        return spec.nbytes

    def calls(self, op: str | Op, inputs: Mapping[str, Value | None], **params: Any) -> tuple[Value, ...]:
        """Adds a call of an operator, which validates it and gives the shapes of the outputs."""
        operator = ALL_OPERATORS[op] if isinstance(op, str) else op
        given = {name: value for name, value in inputs.items() if value is not None}
        problem = operator.problem(**{name: value.spec for name, value in given.items()}, **params)
        specs = list(problem.outputs.values())
        if not any(spec.size for spec in specs):
            return tuple(self.constant(np.empty(spec.shape, spec.dtype)) for spec in specs)
        if op in _CHEAP and all(value.is_constant for value in given.values()):
            self._room -= sum(self._fitting_bytes(spec.shape, spec.dtype) for spec in specs)
            arrays = operator.references(problem, {name: value.data for name, value in given.items()})
            return tuple(self.constant(array, spec.dtype) for array, spec in zip(arrays, specs, strict=True))

        def node() -> Node:
            outputs = tuple(self._new(spec.shape, spec.dtype) for spec in specs)
            result = specs[0].dtype if operator.takes_epilogue else F32
            return Call((self.step.name,), given, outputs, operator, params, load(RESULT, result))

        return self._once((operator, *given.items(), repr(params)), node)

    def call(self, op: str | Op, inputs: Mapping[str, Value | None], **params: Any) -> Value:
        return self.calls(op, inputs, **params)[0]

    def map(
        self, formula: Formula, *inputs: Value, axes: Sequence[int] = (), dtype: Any = None, exact: bool = False
    ) -> Value:
        """A result for each element of the inputs, which are broadcast. Reductions in the formula run over `axes`.

        A float result has the type of the first float input, unless `dtype` says otherwise. `exact` is for a formula
        that looks for the element that equals a maximum.
        """
        shape = broadcast_shape(inputs)
        return self._compute(formula, inputs, axes, shape, dtype, exact)

    def deferred(self, formula: Formula, *inputs: Value, dtype: DType) -> Value:
        """As `map`, but of constants too it makes a node, which costs nothing if its result is never read."""
        shape, operands = broadcast_shape(inputs), Operands()
        result, y = formula(*(operands.load(x.expanded(shape)) for x in inputs)), self._new(shape, dtype)
        self.nodes.append(self._compute_node(operands.values, y, result, (), False))
        return y

    def writer(self, x: Value) -> Node | None:
        return next((node for node in reversed(self.nodes) if x.tensor in node.writes), None)

    def reduce(
        self, formula: Formula, *inputs: Value, axes: Sequence[int], keepdims: Any = True, exact: bool = False
    ) -> Value:
        """As `map`, for a formula that has one result for each row."""
        shape = broadcast_shape(inputs)
        rows = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
        y = self._compute(formula, inputs, axes, rows, None, exact)
        return y if keepdims else self.reshape(y, [extent for axis, extent in enumerate(shape) if axis not in axes])

    def _compute(
        self,
        formula: Formula,
        inputs: Sequence[Value],
        axes: Sequence[int],
        wanted: tuple[int, ...],
        dtype: Any,
        exact: bool,
    ) -> Value:
        """Works once along an axis that all inputs repeat, and repeats the result."""
        whole = broadcast_shape(inputs)
        others = [axis for axis in range(len(whole)) if axis not in axes]
        inputs = [x.expanded(whole).collapsed(others) for x in inputs]
        shape = broadcast_shape(inputs)
        kept = tuple(map(min, shape, wanted))
        kept = tuple(1 if axis in axes and wanted[axis] == 1 else extent for axis, extent in enumerate(kept))
        floats = next((x.dtype for x in inputs if x.dtype.kind == "f"), F32) if dtype is None else np.dtype(dtype)
        if 0 in shape or all(x.is_constant for x in inputs):
            return self._folded(formula, inputs, axes, kept, floats).expanded(wanted)
        operands = Operands()
        result = formula(*(_number(x) or operands.load(self._unwidened(x.expanded(shape))) for x in inputs))
        if math.prod(shape[axis] for axis in axes) == 1:
            (result,), axes = rewritten([result], _of_one_element), ()
        values = {name: operands.values[name] for name in loads_of([result])}
        dtype = floats if result.dtype == F32 else result.dtype
        if not result.operands and [(x.dtype, x.shape) for x in values.values()] == [(dtype, kept)]:
            return next(iter(values.values())).expanded(wanted)
        key = result, *values.values(), tuple(axes), shape, kept, dtype
        if key not in self._made:
            y = self._new(kept, dtype)
            self.nodes.append(self._compute_node(values, y.expanded(shape), result, axes, exact))
            self._made[key] = (y,)
            if values and not result.operands and dtype == F32:
                self._widened[y.tensor] = next(iter(values.values()))
        return self._made[key][0].expanded(wanted)

    def _unwidened(self, x: Value) -> Value:
        """A kernel widens halves as it loads them, so it need not read a model's own cast of them."""
        source = self._widened.get(x.tensor)
        return (source and source.seen_through(x.map)) or x

    def _compute_node(
        self, values: Mapping[str, Value], y: Value, result: Expr, axes: Sequence[int], exact: bool
    ) -> Node:
        rows = [row_map(y.shape, axes)] if axes else []
        node = compute_node([self.step.name], values, {y: result}, rows)
        if node is None:
            plain = {
                name: x if x.map.is_plain else self.stored(x.collapsed()).expanded(x.shape)
                for name, x in values.items()
            }
            node = compute_node([self.step.name], plain, {y: result}, rows)
        assert node is not None
        return replace(node, needs_stored_inputs=exact and bool(axes))

    def _folded(
        self, formula: Formula, inputs: Sequence[Value], axes: Sequence[int], kept: tuple[int, ...], floats: DType
    ) -> Value:
        """Constants may be float64, which the reference computes in anyway."""
        result = formula(
            *(load(f"x{index}", F32 if x.dtype.kind == "f" else x.dtype) for index, x in enumerate(inputs))
        )
        shape = broadcast_shape(inputs)

        def compute() -> Any:
            self._fitting_bytes(shape, result.dtype)
            # Only the rows of a reduction can be empty here, and then no input's values matter.
            arrays = [x.data if x.is_constant else np.zeros(x.shape, x.dtype) for x in inputs]
            named = {f"x{index}": array for index, array in enumerate(arrays)}
            return np.broadcast_to(evaluate([result], named, shape, axes)[0], kept)

        return self.fold(kept, floats if result.dtype == F32 else result.dtype, compute)

    def stored(self, x: Value) -> Value:
        """The view's elements as a tensor of their own."""
        if x.is_constant:
            return self.fold(x.shape, x.dtype, lambda: x.data)
        (copy,) = self._once(x, lambda: copy_node(self.step.name, x, self._new(x.shape, x.dtype)))
        return Value(copy.tensor, IndexMap.dense(x.shape))

    def view(self, x: Value, view: IndexMap) -> Value:
        """`view` gives positions among the elements of `x` in C order. Where no strides can say it, `x` is copied."""
        if not view.size:
            return self.constant(np.empty(view.shape, x.dtype))
        return x.seen_through(view) or Value(self.stored(x).tensor, view)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        spec = TensorSpec(shape, x.dtype)
        if spec.size != x.map.size:
            raise invalid("the new shape", spec.shape, f"as many elements as in {x.shape}")
        return x if spec.shape == x.shape else self.view(x, IndexMap.dense(spec.shape))

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        if sorted(axes) != list(range(len(x.shape))):
            raise invalid("perm", axes, f"each axis of {x.shape} once")
        return x.permuted(axes)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        shape = TensorSpec(_broadcast([x.shape, tuple(shape)]), x.dtype).shape
        if 0 in shape:
            return self.constant(np.empty(shape, x.dtype))
        if x.is_constant:
            self._fitting_bytes(shape, x.dtype)
        return x.expanded(shape)

    def slice(self, x: Value, ranges: Mapping[int, range]) -> Value:
        """Keeps the given indices of some axes."""
        shape = [len(ranges.get(axis, range(extent))) for axis, extent in enumerate(x.shape)]
        if 0 in shape:
            return self.constant(np.empty(shape, x.dtype))
        view = IndexMap.dense(x.shape)
        for axis, indices in ranges.items():
            view = view.cut(axis, indices)
        return self.view(x, view)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        first = parts[0]
        if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :], part.dtype) for part in parts}) > 1:
            found = [part.shape for part in parts]
            raise invalid("the shapes of the inputs", found, f"one type, and a difference along axis {axis} alone")
        shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
        parts = reduce(partial(_appended, axis), (part for part in parts if part.shape[axis]), []) or [first]
        if len(parts) == 1:
            return parts[0]
        if all(part.is_constant for part in parts):
            return self.fold(shape, first.dtype, lambda: np.concatenate([part.data for part in parts], axis))
        inputs = {f"x{index}": part for index, part in enumerate(parts)}
        return self._once(
            ("concat", axis, *parts), lambda: Concat((self.step.name,), inputs, (self._new(shape, first.dtype),), axis)
        )[0]


def _appended(axis: int, parts: list[Value], part: Value) -> list[Value]:
    """Two views of one tensor that differ only in where they start are one view, such as the halves of a split."""
    last = parts[-1] if parts else None
    if last is None or last.tensor is not part.tensor or last.map.axes != part.map.axes:
        return [*parts, part]
    axes = list(part.map.axes)
    axes[axis] = ((2, part.map.offset - last.map.offset), *axes[axis])
    both = IndexMap(last.map.offset, tuple(axes))
    return [*parts[:-1], Value(part.tensor, certain(both.reshaped(both.shape)))]


def broadcast_shape(values: Sequence[Value]) -> tuple[int, ...]:
    return _broadcast([value.shape for value in values])


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise invalid("the shapes of the inputs", list(shapes), "shapes that broadcast") from None


def _number(x: Value) -> Expr | None:
    """A constant that is the same everywhere is written into the kernel."""
    single = x.collapsed()
    return constant(single.data.item(), x.dtype) if x.is_constant and single.map.size == 1 else None


def _of_one_element(node: Expr) -> Expr | None:
    if not node.is_reduction:
        return None
    (x,) = node.operands
    return x - x if node.function in ("residue", "variance") else x
