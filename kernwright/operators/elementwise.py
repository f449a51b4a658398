"""Arithmetic on each element, with broadcasting, and conversion between the float types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernwright.core.dtypes import F32, FLOATS, HostArray, parse_dtype, short_name
from kernwright.core.epilogue import Epilogue
from kernwright.core.errors import invalid
from kernwright.core.expression import apply, load
from kernwright.core.problem import Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import check_dtype, choice, real, require
from kernwright.operators.common.axes import example_shape
from kernwright.operators.common.formulas import Formula, FormulaOp

_BINARY = ("add", "sub", "mul", "div", "pow", "max", "min", "prelu")
_UNARY = ("identity", "abs", "neg", "exp", "log", "sqrt", "reciprocal", "tanh", "erf", "softplus")
_FUNCTIONS = (*_BINARY, *_UNARY)
# The operand that tuning keeps positive: near a pole, one huge result would hide the errors in all the others.
_POSITIVE = {"div": "b", "pow": "a", "log": "a", "sqrt": "a", "reciprocal": "a"}


class Elementwise(FormulaOp):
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
        epilogue = Epilogue.of(activation=activations.parse_activation(activation))
        return Problem(self, inputs, TensorSpec(shape, a.dtype), params, epilogue)

    def formula(self, problem: Problem) -> Formula:
        """The activation is the epilogue."""
        function, scale, shift = (problem.params[name] for name in ("function", "scale", "shift"))
        result, *others = map(load, problem.inputs)
        if function != "identity":
            result = 1 / result if function == "reciprocal" else apply(function, result, *others)
        result = result if scale == 1 else result * scale
        return Formula([result + shift if shift else result], problem.output.shape)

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


class Cast(FormulaOp):
    """Converts between f32 and f16."""

    name = "cast"
    usage = "--x 1x3x224x224 --arg-dtype f16"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, dtype: Any) -> Problem:
        check_dtype("x", require("x", x), FLOATS)
        if parse_dtype(dtype) not in FLOATS:
            raise invalid("dtype", dtype, "float32 or float16")
        return Problem(self, {"x": x}, TensorSpec(x.shape, dtype))

    def formula(self, problem: Problem) -> Formula:
        return Formula([load("x")], problem.output.shape)

    def tags(self, problem: Problem) -> Sequence[str]:
        return ["to", short_name(problem.output.dtype)]

    def kinship(self, problem: Problem) -> Any:
        return [problem.first_input.dtype.name, problem.output.dtype.name]

    def example(self, pick: Pick) -> dict[str, Any]:
        return {"x": TensorSpec(example_shape(pick, 0), pick(FLOATS)), "dtype": pick(FLOATS)}
