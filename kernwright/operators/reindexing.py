"""Transpose, slice and concat: each output is a copy of views of the inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms.arrangement import axis_names, ranked_view
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.copying import CopyOp, plain_copy
from kernwright.algorithms.movement import EXAMPLE_TYPES, Movement, MoveTiles
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.view import Axis, View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray, unsigned
from kernwright.core.errors import invalid
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, check_movable, require
from kernwright.operators.common.axes import checked_axes, checked_axis, example_shape, per_axis
from kernwright.operators.common.images import EDGES


class Transpose(CopyOp):
    """Puts the axes in another order."""

    name = "transpose"
    usage = "--x 1x3x224x224 --axes 0,2,3,1"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, axes: Any) -> Problem:
        check_movable("x", require("x", x))
        order = checked_axes("axes", per_axis("axes", axes, x.ndim), x.ndim)
        return Problem(self, {"x": x}, TensorSpec([x.shape[axis] for axis in order], x.dtype), {"axes": order})

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        return bits.transpose(problem.params["axes"])

    def movement(self, problem: Problem) -> Movement:
        names = axis_names(problem.output.ndim)
        target = View.of(OUTPUT, problem.output, [names[axis] for axis in problem.params["axes"]])
        return plain_copy(ranked_view("x", problem.first_input), target)

    def tags(self, problem: Problem) -> Sequence[str]:
        return ["".join(map(str, problem.params["axes"]))]

    def example(self, pick: Pick) -> dict[str, Any]:
        shape = example_shape(pick)
        left = list(range(len(shape)))
        axes = [left.pop(pick(range(len(left)))) for _ in shape]
        return {"x": TensorSpec(shape, pick(EXAMPLE_TYPES)), "axes": axes}


class Slice(CopyOp):
    """Copies x[start:stop:step] on every axis."""

    name = "slice"
    usage = "--x 1x116x28x28 --starts 0,58,0,0 --stops 1,116,28,28 --steps 1,1,1,1"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, starts: Any, stops: Any, steps: Any = None) -> Problem:
        check_movable("x", require("x", x))
        given = {"starts": starts, "stops": stops, "steps": (1,) * x.ndim if steps is None else steps}
        for name, value in given.items():
            given[name] = per_axis(name, value, x.ndim)
            if not all(part is None or type(part) is int for part in given[name]):
                raise invalid(name, value, "a whole number or None for each axis")
        if 0 in given["steps"]:
            raise invalid("steps", steps, "no step of 0")
        taken = [
            range(extent)[start:stop:step] for extent, start, stop, step in zip(x.shape, *given.values(), strict=True)
        ]
        params = {
            "starts": tuple(part.start if part else 0 for part in taken),
            "steps": tuple(part.step if len(part) > 1 else 1 for part in taken),
        }
        return Problem(self, {"x": x}, TensorSpec(map(len, taken), x.dtype), params)

    def rearranged(self, problem: Problem, bits: HostArray) -> HostArray:
        ends = zip(problem.params["starts"], problem.params["steps"], strict=True)
        rest = bits[tuple(slice(start, None, step) for start, step in ends)]
        return np.asarray(rest[tuple(map(slice, problem.output.shape))])

    def movement(self, problem: Problem) -> Movement:
        source = ranked_view("x", problem.first_input)
        cuts = zip(
            list(source.axes), problem.params["starts"], problem.output.shape, problem.params["steps"], strict=True
        )
        for name, start, count, step in cuts:
            source = _part(source, name, start, count, step)
        return plain_copy(source, ranked_view(OUTPUT, problem.output))

    def example(self, pick: Pick) -> dict[str, Any]:
        shape = example_shape(pick)
        cuts = ((None, None, 1), (0, 99, 1), (-3, None, 1), (-4, 99, 2), (None, None, -1), (0, 8, 3), (9, -99, -2))
        starts, stops, steps = zip(*(pick(cuts) for _ in shape), strict=True)
        return {"x": TensorSpec(shape, pick(EXAMPLE_TYPES)), "starts": starts, "stops": stops, "steps": steps}


def _part(view: View, axis: str, start: int, count: int, step: int = 1) -> View:
    stride = view.axes[axis].stride
    return replace(view, axes={**view.axes, axis: Axis(count, stride * step)}, start=view.start + start * stride)


class Concat(Op):
    """Joins two tensors along an axis."""

    name = "concat"
    usage = "--a 1x64x56x56 --b 1x32x56x56 --axis 1"
    tensors = ("a", "b")

    def problem(self, a: TensorSpec, b: TensorSpec, *, axis: Any) -> Problem:
        check_movable("a", require("a", a))
        check_dtype("b", require("b", b), [a.dtype])
        if a.ndim == 0 or a.ndim != b.ndim:
            raise invalid("the shapes of a and b", (a.shape, b.shape), "the same rank, of at least 1")
        axis = checked_axis("axis", axis, a.ndim)
        before, after = a.shape[:axis], a.shape[axis + 1 :]
        if b.shape != (*before, b.shape[axis], *after):
            raise invalid("the shape of b", b.shape, f"that of a, {a.shape}, on every axis but {axis}")
        output = TensorSpec((*before, a.shape[axis] + b.shape[axis], *after), a.dtype)
        return Problem(self, {"a": a, "b": b}, output, {"axis": axis})

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        bits = [inputs[name].view(unsigned(problem.output.itemsize)) for name in self.tensors]
        return np.ascontiguousarray(np.concatenate(bits, problem.params["axis"])).view(problem.output.dtype)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return [SideBySide()]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"axis{problem.params['axis']}"]

    def tolerance(self, problem: Problem) -> float:
        return 0.0

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        return {
            name: random_array(TensorSpec(spec.shape, unsigned(spec.itemsize)), rng).view(spec.dtype)
            for name, spec in problem.inputs.items()
        }

    def example(self, pick: Pick) -> dict[str, Any]:
        shape, dtype = example_shape(pick), pick(EXAMPLE_TYPES)
        axis = pick(range(len(shape)))
        other = (*shape[:axis], pick(EDGES[:9]), *shape[axis + 1 :])
        return {"a": TensorSpec(shape, dtype), "b": TensorSpec(other, dtype), "axis": axis}


class SideBySide(Algorithm):
    """One launch, in which the first work-items copy one input and the rest the other."""

    name = "direct"

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        largest = max(self._copies(problem), key=lambda copy: problem.inputs[copy.source.name].size)
        return MoveTiles(largest).space(problem, device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        parts = [MoveTiles(copy).tiling(problem, config) for copy in self._copies(problem)]
        views = {name: ranked_view(name, spec) for name, spec in {**problem.inputs, OUTPUT: problem.output}.items()}
        items, context = sum(part.grid.items for part in parts), {"parts": parts}
        spec = KernelSpec(
            problem.op.name, "ops/concat.jinja", views, items, config["local_size"], config["vector_width"], context
        )
        return Plan(buffers_of(problem), (render(spec, device),))

    def _copies(self, problem: Problem) -> list[Movement]:
        target, position = ranked_view(OUTPUT, problem.output), problem.params["axis"]
        axis, starts = list(target.axes)[position], (0, problem.first_input.shape[position])
        return [
            plain_copy(ranked_view(name, spec), _part(target, axis, start, spec.shape[position]))
            for (name, spec), start in zip(problem.inputs.items(), starts, strict=True)
            if spec.size
        ]
