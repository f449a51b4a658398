"""Operators that are expressions of their inputs. One gives its formula, and gets its kernels and its reference."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernwright.algorithms.arrangement import axis_names
from kernwright.algorithms.computation import Computation
from kernwright.algorithms.split_rows import computation_algorithms
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.expression import Expr, apply, evaluate
from kernwright.core.problem import Algorithm, MultiOutputOp, Problem
from kernwright.core.tensor import TensorSpec


class Formula(NamedTuple):
    """A result for each output, at every point of `shape`. Reductions run over `axes`."""

    results: Sequence[Expr]
    shape: tuple[int, ...]
    axes: tuple[int, ...] = ()


class FormulaOp(MultiOutputOp):
    @abstractmethod
    def formula(self, problem: Problem) -> Formula: ...

    def seen(self, problem: Problem, name: str, spec: TensorSpec) -> TensorSpec:
        """A tensor in a shape that broadcasts to the formula's. It may only split axes and add ones of extent 1."""
        return spec

    def computation(self, problem: Problem) -> Computation:
        results, shape, axes = self.formula(problem)
        names = axis_names(len(shape))
        specs = {**problem.inputs, **problem.outputs}
        views = {name: View.of(name, self.seen(problem, name, spec), names) for name, spec in specs.items()}
        by_output, extents = dict(zip(problem.outputs, results, strict=True)), dict(zip(names, shape, strict=True))
        return Computation.of(self.name, views, by_output, extents, [names[axis] for axis in axes])

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return computation_algorithms(self.computation(problem), device)

    def references(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]:
        results, shape, axes = self.formula(problem)
        first, *others = evaluate(results, self._arrays(problem, inputs), shape, axes)
        return self._as_outputs(
            problem, [problem.epilogue.apply(first, inputs) if problem.epilogue.activation else first, *others]
        )

    def _arrays(self, problem: Problem, inputs: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {
            name: inputs[name].reshape(self.seen(problem, name, spec).shape) for name, spec in problem.inputs.items()
        }

    def _as_outputs(self, problem: Problem, values: Sequence[HostArray]) -> list[HostArray]:
        arrays = []
        for (name, spec), value in zip(problem.outputs.items(), values, strict=True):
            whole = np.broadcast_to(value, self.seen(problem, name, spec).shape).reshape(spec.shape)
            with np.errstate(all="ignore"):
                arrays.append(whole.astype(np.float32 if spec.dtype.kind == "f" else spec.dtype))
        return arrays


def softmax(x: Expr) -> Expr:
    powers = apply("exp", x - apply("reduce_max", x))
    return powers * (1 / apply("reduce_sum", powers))


def log_softmax(x: Expr) -> Expr:
    """The logarithm of a softmax would be infinite wherever that underflows."""
    shifted = x - apply("reduce_max", x)
    return shifted - apply("log", apply("reduce_sum", apply("exp", shifted)))


def standardized(x: Expr, epsilon: float) -> Expr:
    return (x - apply("mean", x) - apply("residue", x)) * apply("rsqrt", apply("variance", x) + epsilon)


def rms_normalized(x: Expr, epsilon: float) -> Expr:
    return x * apply("rsqrt", apply("mean", x * x) + epsilon)


def scaled_and_shifted(x: Expr, scale: Expr | None, bias: Expr | None) -> Expr:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias
