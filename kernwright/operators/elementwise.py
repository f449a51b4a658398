"""Arithmetic on each element, with broadcasting, and conversion between the float types."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import arranged, innermost, ranked_view
from kernwright.algorithms.tiling import Tiled, Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import unflattened
from kernwright.codegen.view import Views, merge_where_possible
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32, FLOATS, HostArray, parse_dtype, short_name
from kernwright.core.epilogue import Epilogue
from kernwright.core.errors import invalid
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import check_dtype, choice, real, require
from kernwright.operators.common.axes import example_shape

_BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "prelu": lambda a, b: np.where(a < 0, a * b, a),
}
_UNARY: dict[str, Callable[..., Any]] = {
    "identity": np.positive,
    "abs": np.abs,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "softplus": lambda a: np.logaddexp(a, 0),
}
_FUNCTIONS = {**_BINARY, **_UNARY}
# The operand that tuning keeps positive: near a pole, one huge result would hide the errors in all the others.
_POSITIVE = {"div": "b", "pow": "a", "log": "a", "sqrt": "a", "reciprocal": "a"}


class Elementwise(Op):
    """Applies a function to each element of one tensor, or of two that broadcast."""

    name = "elementwise"
    usage = "--a 1x96x56x56 --b 1x96x1x1 --function mul"
    tensors = ("a", "b")
    in_place = ("a", "b")

    def problem(
        self,
        a: TensorSpec,
        b: TensorSpec | None = None,
        *,
        function: Any,
        scale: Any = 1.0,
        shift: Any = 0.0,
        activation: Any = None,
    ) -> Problem:
        check_dtype("a", require("a", a), FLOATS)
        function = choice("function", function, list(_FUNCTIONS))
        if (b is None) == (function in _BINARY):
            raise invalid("b", b and b.shape, f"{'None' if b else 'a tensor'} for the function {function!r}")
        inputs, shape = {"a": a}, a.shape
        if b is not None:
            check_dtype("b", b, [a.dtype, F32])
            inputs["b"], shape = b, _broadcast_shape(a, b)
        params = {"function": function, "scale": real("scale", scale), "shift": real("shift", shift)}
        epilogue = Epilogue(activation=activations.parse_activation(activation))
        return Problem(self, inputs, TensorSpec(shape, a.dtype), params, epilogue)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        params = problem.params
        with np.errstate(all="ignore"):
            values = _FUNCTIONS[params["function"]](*(inputs[name].astype(np.float64) for name in problem.inputs))
            values = activations.activate(values * params["scale"] + params["shift"], problem.epilogue.activation)
            return np.asarray(values, np.float32)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return FlatElements(), ElementTiles()

    def tags(self, problem: Problem) -> Sequence[str]:
        return [problem.params["function"], activations.activation_tag(problem.epilogue.activation)]

    def kinship(self, problem: Problem) -> Any:
        broadcast = [spec.shape != problem.output.shape for spec in problem.inputs.values()]
        return [problem.output.dtype.name, problem.params["function"], broadcast]

    def flops(self, problem: Problem) -> int:
        return problem.output.size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        positive = _POSITIVE.get(problem.params["function"])
        return {
            name: random_array(spec, rng, *((0.25, 4) if name == positive else (-2, 2)))
            for name, spec in problem.inputs.items()
        }

    def example(self, pick: Pick) -> dict[str, Any]:
        shape, dtype = example_shape(pick, 0), pick(FLOATS)
        function = pick(list(pick((_BINARY, _BINARY, _UNARY))))
        arguments = {"function": function, "scale": pick((1.0, 1.0, -0.5)), "shift": pick((0.0, 0.0, 0.25))}
        arguments.update(a=TensorSpec(shape, dtype), activation=pick((None, pick(activations.EXAMPLES))))
        if function in _BINARY:
            smaller = [pick((1, extent)) for extent in shape[pick((0, 0, 1)) :]]
            shapes = pick(((shape, shape), (shape, smaller), (shape, smaller), (smaller, shape)))
            arguments.update(a=TensorSpec(shapes[0], dtype), b=TensorSpec(shapes[1], pick((dtype, dtype, F32))))
        return arguments


def _broadcast_shape(a: TensorSpec, b: TensorSpec) -> tuple[int, ...]:
    rank = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (rank - spec.ndim) + spec.shape for spec in (a, b)), strict=True))
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise invalid("the shape of b", b.shape, f"one that broadcasts with that of a, {a.shape}")
    return tuple(right if left == 1 else left for left, right in pairs)


class Cast(Op):
    """Converts between f32 and f16."""

    name = "cast"
    usage = "--x 1x3x224x224 --arg-dtype f16"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, dtype: Any) -> Problem:
        check_dtype("x", require("x", x), FLOATS)
        if parse_dtype(dtype) not in FLOATS:
            raise invalid("dtype", dtype, "float32 or float16")
        return Problem(self, {"x": x}, TensorSpec(x.shape, dtype))

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        return inputs["x"].astype(np.float32)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return [ElementTiles()]

    def tags(self, problem: Problem) -> Sequence[str]:
        return ["to", short_name(problem.output.dtype)]

    def kinship(self, problem: Problem) -> Any:
        return [problem.first_input.dtype.name, problem.output.dtype.name]

    def example(self, pick: Pick) -> dict[str, Any]:
        return {"x": TensorSpec(example_shape(pick, 0), pick(FLOATS)), "dtype": pick(FLOATS)}


def _views(problem: Problem) -> Views:
    rank = problem.output.ndim
    inputs = {name: ranked_view(name, spec, rank).broadcast() for name, spec in problem.inputs.items()}
    return arranged({**inputs, OUTPUT: ranked_view(OUTPUT, problem.output)}, OUTPUT)


class ElementTiles(Tiled):
    """`columns` vectors along the output's contiguous axis, in each of `rows` steps of the axis next to it."""

    def arrangement(self, problem: Problem) -> tuple[Views, str, str]:
        """The views, the axis that rows lie along (or "" for none), and the one that vectors do."""
        views = _views(problem)
        down, along = ["", *views[OUTPUT].axes][-2:]
        # Rows along an input's own contiguous axis turn its gathers into a transpose in registers.
        whole = (view for view in views.values() if view.extents == views[OUTPUT].extents)
        return views, next((axis for axis in map(innermost, whole) if axis != along), down), along

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        views, down, along = self.arrangement(problem)
        extents, lockstep = views[OUTPUT].extents, knobs.lockstep(device)
        length, widths = extents[along], knobs.vector_widths(device, extents[along])
        streams = [view for view in views.values() if view.extents == extents]
        width = min(max(knobs.preferred_width(device, view, along) for view in streams), widths[-1])

        def allows(config: Config) -> bool:
            vectors, lanes = config["rows"] * config["columns"], config["vector_width"]
            small = vectors * lanes <= 64 and config["columns"] * lanes <= 32 if lockstep else vectors <= 16
            return small and knobs.columns_fit(config["columns"], lanes, length)

        space = {
            "vector_width": widths,
            "rows": [rows for rows in (1, 2, 4, 8) if rows <= extents.get(down, 1)],
            "columns": knobs.column_counts(length, widths, 4 if lockstep else 16),
        }
        if lockstep:
            loaded = width * sum(view.itemsize for view in streams if view.name != OUTPUT)
            vectors = knobs.affordable(device, min(8, ceil_div(32, max(loaded, 4))), problem.output.size // width)
            rows, columns = (vectors, 1) if down else (1, vectors)
        else:
            whole = ceil_div(length, width)
            rows, columns = (max(1, 4 // whole), whole) if whole <= 8 else (1, 4)
        return Space(space, {"vector_width": width, "rows": rows, "columns": columns}, allows)

    def tiling(self, problem: Problem, config: Config) -> Tiling:
        views, down, along = self.arrangement(problem)
        width = config["vector_width"]
        tile = {down: config["rows"], along: config["columns"] * width}
        context = {
            "function": "identity",
            "scale": 1,
            "shift": 0,
            **problem.params,
            "operands": {name: views[name] for name in problem.inputs},
            "lanes": Lanes(along, width),
            "vectors": [{down: row, along: at} for row in range(tile[down]) for at in range(0, tile[along], width)],
            "looked_up": {},
            **self._lookups(problem),
        }
        return Tiling("ops/elementwise.jinja", views, Grid(views[OUTPUT].extents, tile, (along,)), width, context)

    def _lookups(self, problem: Problem) -> dict[str, Any]:
        return {}


class FlatElements(ElementTiles):
    """Vectors run through the whole tensor, and each lane looks up its own element of the operand that broadcasts.

    That keeps accesses wide where the rows between broadcasts are short or odd, as 7x7 planes are.
    """

    name = "flat"

    def arrangement(self, problem: Problem) -> tuple[Views, str, str]:
        views = _views(problem)
        extents = views[OUTPUT].extents
        whole = {name: view for name, view in views.items() if view.extents == extents}
        flat = merge_where_possible(whole, list(extents), "i")
        return {**views, **flat} if flat and len(flat) > 1 else {}, "", "i"

    def tile_space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        flat, (views, _, along) = self.arrangement(problem)[0], ElementTiles().arrangement(problem)
        if not flat or device.has(Feature.UNALIGNED_VECTORS):
            return None
        if knobs.aligned_width(flat[OUTPUT], "i") <= knobs.aligned_width(views[OUTPUT], along):
            return None
        return super().tile_space(problem, device)

    def _lookups(self, problem: Problem) -> dict[str, Any]:
        views = _views(problem)
        extents = views[OUTPUT].extents
        coordinates = partial(unflattened, axes=extents)
        return {"looked_up": {name: coordinates for name, view in views.items() if view.extents != extents}}
