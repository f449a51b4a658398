"""Layer, RMS and group normalisation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.rows import Rows
from kernwright.core.dtypes import F32, FLOATS, HostArray
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, load
from kernwright.core.problem import Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import check_dtype, check_shape, integer, not_negative, require
from kernwright.operators.common.axes import checked_axis, example_shape
from kernwright.operators.common.formulas import Formula, FormulaOp, rms_normalized, scaled_and_shifted, standardized
from kernwright.operators.common.images import EDGES, Image, channel_axis, checked_image, example_image


class _Norm(FormulaOp):
    def _inputs(
        self, x: TensorSpec, shape: tuple[int, ...], meaning: str, **given: TensorSpec | None
    ) -> dict[str, TensorSpec]:
        check_dtype("x", x, FLOATS)
        parameters = {name: spec for name, spec in given.items() if spec is not None}
        for name, spec in parameters.items():
            check_shape(name, spec, shape, meaning)
            check_dtype(name, spec, [x.dtype, F32])
        return {"x": x, **parameters}

    def _affine(self, problem: Problem, normal: Expr) -> Expr:
        return scaled_and_shifted(
            normal, *(load(name) if name in problem.inputs else None for name in ("scale", "bias"))
        )

    def kinship(self, problem: Problem) -> Any:
        """The size of a row, and how it lies in memory, decide whether it is best read once or twice."""
        rows = Rows(self.computation(problem))
        return [problem.output.dtype.name, rows.by_rows, rows.is_woven, rows.shares_sectors, rows.length.bit_length()]

    def flops(self, problem: Problem) -> int:
        return 8 * problem.output.size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        # A mean far from 0 shows an element that was left out, or one from outside that was counted as 0.
        return {**super().tuning_inputs(problem, rng), "x": random_array(problem.first_input, rng, 6, 8)}


class LayerNorm(_Norm):
    """Normalises by the mean and the variance over the last axes, then scales and shifts."""

    name = "layer_norm"
    usage = "--x 32x197x768 --scale 768 --bias 768"
    tensors: tuple[str, ...] = ("x", "scale", "bias")

    def problem(
        self,
        x: TensorSpec,
        scale: TensorSpec | None = None,
        bias: TensorSpec | None = None,
        *,
        axis: Any = -1,
        epsilon: Any = 1e-5,
    ) -> Problem:
        return _over_last_axes(self, x, axis, epsilon, scale=scale, bias=bias)

    def formula(self, problem: Problem) -> Formula:
        normal = standardized(load("x"), problem.params["epsilon"])
        return Formula([self._affine(problem, normal)], problem.output.shape, _last_axes(problem))

    def example(self, pick: Pick) -> dict[str, Any]:
        return _last_axes_example(pick, self.tensors[1:])


class RmsNorm(_Norm):
    """Divides by the root of the mean square over the last axes, then scales."""

    name = "rms_norm"
    usage = "--x 1x512x4096 --scale 4096"
    tensors = ("x", "scale")

    def problem(
        self, x: TensorSpec, scale: TensorSpec | None = None, *, axis: Any = -1, epsilon: Any = 1e-5
    ) -> Problem:
        return _over_last_axes(self, x, axis, epsilon, scale=scale)

    def formula(self, problem: Problem) -> Formula:
        normal = rms_normalized(load("x"), problem.params["epsilon"])
        return Formula([self._affine(problem, normal)], problem.output.shape, _last_axes(problem))

    def example(self, pick: Pick) -> dict[str, Any]:
        return _last_axes_example(pick, self.tensors[1:])


def _over_last_axes(op: _Norm, x: TensorSpec, axis: Any, epsilon: Any, **given: TensorSpec | None) -> Problem:
    axis = checked_axis("axis", axis, require("x", x).ndim)
    inputs = op._inputs(x, x.shape[axis:], f"that of x from axis {axis} on", **given)
    return Problem(
        op, inputs, TensorSpec(x.shape, x.dtype), {"axis": axis, "epsilon": not_negative("epsilon", epsilon)}
    )


def _last_axes(problem: Problem) -> tuple[int, ...]:
    return tuple(range(problem.params["axis"], problem.output.ndim))


def _last_axes_example(pick: Pick, parameters: Sequence[str]) -> dict[str, Any]:
    shape, dtype = list(example_shape(pick)), pick(FLOATS)
    axis = pick((-1, -1, pick(range(len(shape)))))
    if len(shape) <= 3:
        shape[-1] = pick((shape[-1], 96, 384, 1031))
    given = {name: pick((None, TensorSpec(shape[axis:], dtype), TensorSpec(shape[axis:], F32))) for name in parameters}
    return {"x": TensorSpec(shape, dtype), **given, "axis": axis}


class GroupNorm(_Norm):
    """Normalises each group of an image's channels by its mean and variance, then scales and shifts each channel."""

    name = "group_norm"
    usage = "--x 2x320x64x64 --scale 320 --bias 320 --groups 32 --activation silu"
    tensors = ("x", "scale", "bias")

    def problem(
        self,
        x: TensorSpec,
        scale: TensorSpec | None = None,
        bias: TensorSpec | None = None,
        *,
        groups: Any,
        epsilon: Any = 1e-5,
        activation: Any = None,
        layout: Any = "NCHW",
    ) -> Problem:
        image, layout = checked_image(x, layout)
        inputs = self._inputs(x, (image.c,), f"one value for each channel of x in {layout}", scale=scale, bias=bias)
        if image.c % (groups := integer("groups", groups)):
            raise invalid("groups", groups, f"a divisor of the {image.c} channels of x")
        params = {"layout": layout, "groups": groups, "epsilon": not_negative("epsilon", epsilon)}
        params["activation"] = activations.as_argument(activations.parse_activation(activation))
        return Problem(self, inputs, TensorSpec(x.shape, x.dtype), params)

    def seen(self, problem: Problem, name: str, spec: TensorSpec) -> TensorSpec:
        """With the channels as groups and their members."""
        groups, axis = problem.params["groups"], channel_axis(problem.params["layout"])
        if spec.ndim == 1:
            spec = spec.split(0, (spec.size, *[1] * (-1 - axis)))
        return spec.split(spec.ndim + axis, (groups, spec.shape[axis] // groups))

    def formula(self, problem: Problem) -> Formula:
        shape = self.seen(problem, "x", problem.output).shape
        group = len(shape) + channel_axis(problem.params["layout"]) - 1
        result = self._affine(problem, standardized(load("x"), problem.params["epsilon"]))
        activation = activations.parse_activation(problem.params["activation"])
        axes = tuple(axis for axis in range(len(shape) - 4, len(shape)) if axis != group)
        return Formula([activation.of(result) if activation else result], shape, axes)

    def tags(self, problem: Problem) -> Sequence[str]:
        params: Mapping[str, Any] = problem.params
        return [f"g{params['groups']}", activations.activation_tag(activations.parse_activation(params["activation"]))]

    def example(self, pick: Pick) -> dict[str, Any]:
        groups, dtype = pick((1, 2, 3, 8)), pick(FLOATS)
        image = Image(pick((1, 2)), groups * pick(EDGES[:8]), pick(EDGES[:9]), pick(EDGES))
        given = {name: pick((None, TensorSpec(image.c, pick((dtype, F32))))) for name in ("scale", "bias")}
        return {
            **example_image(pick, dtype, image),
            **given,
            "groups": groups,
            "activation": pick(activations.EXAMPLES),
        }
