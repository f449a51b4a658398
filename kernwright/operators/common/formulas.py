"""Operators that are expressions of their inputs. One gives its formula, and gets its kernels and its reference."""

import itertools
import math
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kernwright.algorithms.arrangement import axis_names
from kernwright.algorithms.computation import Computation
from kernwright.algorithms.split_rows import computation_algorithms
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, HostArray
from kernwright.core.expression import Disturb, Expr, apply, evaluate, undisturbed
from kernwright.core.problem import Algorithm, MultiOutputOp, Problem
from kernwright.core.tensor import TensorSpec

_BLOCK_ELEMENTS = 2**16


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
        return self._evaluated(problem, inputs)

    def _evaluated(
        self, problem: Problem, inputs: Mapping[str, HostArray], disturb: Disturb = undisturbed
    ) -> list[HostArray]:
        """In blocks of whole rows, which stay in the caches and share the cores."""
        (first, *others), shape, axes = self.formula(problem)
        results = [activation.of(first) if (activation := problem.epilogue.activation) else first, *others]
        arrays = {name: inputs[name].reshape(self._seen_shape(problem, name, shape)) for name in problem.inputs}
        outputs = [
            np.empty(self._seen_shape(problem, name, shape), F32 if spec.dtype.kind == "f" else spec.dtype)
            for name, spec in problem.outputs.items()
        ]

        def fill(block: tuple[slice, ...]) -> None:
            extents = [len(range(extent)[part]) for extent, part in zip(shape, block, strict=True)]
            parts = {name: _part(array, block) for name, array in arrays.items()}
            for output, value in zip(outputs, evaluate(results, parts, extents, axes, disturb), strict=True):
                with np.errstate(all="ignore"):
                    _part(output, block)[...] = value

        blocks = _blocks(shape, axes)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list((pool.map if len(blocks) > 1 else map)(fill, blocks))
        return [output.reshape(spec.shape) for output, spec in zip(outputs, problem.outputs.values(), strict=True)]

    def _seen_shape(self, problem: Problem, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        own = self.seen(problem, name, {**problem.inputs, **problem.outputs}[name]).shape
        return (1,) * (len(shape) - len(own)) + own


def _blocks(shape: Sequence[int], axes: Sequence[int]) -> list[tuple[slice, ...]]:
    size, cuts = math.prod(shape), []
    for axis, extent in enumerate(shape):
        whole = axis in axes or size <= _BLOCK_ELEMENTS
        step = extent if whole else max(extent * _BLOCK_ELEMENTS // size, 1)
        cuts.append([slice(None)] if whole else [slice(first, first + step) for first in range(0, extent, step)])
        size = size if whole else size // extent * step
    return list(itertools.product(*cuts))


def _part(array: HostArray, block: Sequence[slice]) -> HostArray:
    """An axis that broadcasts is kept."""
    index: list[Any] = [slice(None) if extent == 1 else part for extent, part in zip(array.shape, block, strict=True)]
    return array[(*index, ...)]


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
