"""Any expressions over tensors that broadcast: what a network's elementwise nodes and reductions are fused into."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.core import expression
from kernwright.core.accuracy import spread
from kernwright.core.digest import digest
from kernwright.core.dtypes import BOOL, F16, F32, S32, S64, DType, HostArray
from kernwright.core.expression import LOAD, SELECT, Expr, apply, cast, evaluate, load, nodes_of, select
from kernwright.core.problem import OUTPUT, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import formulas
from kernwright.operators.common.axes import example_shape
from kernwright.operators.common.formulas import Formula, FormulaOp

#: They only choose among their operands, so their results are exact.
_EXACT = (
    LOAD,
    SELECT,
    "constant",
    "max",
    "min",
    "reduce_max",
    "reduce_min",
    "clamp",
    "abs",
    "neg",
    "sign",
    "floor",
    "ceil",
    "round",
)
#: More than the relative error of any one function on any device.
_ROUNDING = 2e-6
#: The ranges that test data is drawn from. The first in which the results are numbers is taken.
_RANGES = ((-2, 2), (0.25, 4), (0.05, 0.95), (1.25, 4))
_SAMPLED = 4096


def output_name(position: int) -> str:
    return f"{OUTPUT}{position or ''}"


class Fused(FormulaOp):
    """Computes expressions of any number of tensors, with reductions over one set of axes."""

    name = "fused"
    tensors = ()

    def problem(self, *, formula: Formula, inputs: Mapping[str, TensorSpec], outputs: Sequence[TensorSpec]) -> Problem:
        params = {"formula": expression.to_json(formula.results), "shape": formula.shape, "axes": formula.axes}
        more = {output_name(position): spec for position, spec in enumerate(outputs) if position}
        return Problem(self, inputs, outputs[0], params, more_outputs=more)

    def formula(self, problem: Problem) -> Formula:
        params = problem.params
        return Formula(expression.from_json(params["formula"]), params["shape"], params["axes"])

    def tags(self, problem: Problem) -> Sequence[str]:
        """The functions that say most about it: its reductions, and the last ones."""
        nodes = [node for node in nodes_of(self.formula(problem).results) if node.operands]
        telling = [node.function.removeprefix("reduce_") for node in nodes if node.is_reduction][:2]
        return list(dict.fromkeys([*telling, *(node.function for node in nodes[-3:])]))[:3] or ["copy"]

    def kinship(self, problem: Problem) -> Any:
        types = [spec.dtype.name for spec in (*problem.inputs.values(), *problem.outputs.values())]
        return [types, digest(problem.params["formula"]), len(problem.params["axes"])]

    def flops(self, problem: Problem) -> int:
        results, shape, _ = self.formula(problem)
        return math.prod(shape) * sum(bool(node.operands) for node in nodes_of(results))

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        results, _, axes = self.formula(problem)

        def share_of_numbers(bounds: tuple[float, float]) -> float:
            sample = {
                name: _drawn(TensorSpec((_SAMPLED, 2), spec.dtype), rng, bounds)
                for name, spec in problem.inputs.items()
            }
            return min(float(np.isfinite(value).mean()) for value in evaluate(results, sample, (_SAMPLED, 2), [1]))

        bounds = max(_RANGES, key=share_of_numbers)
        if any(node.function == "reduce_prod" for node in nodes_of(results)):
            reach = math.prod(problem.params["shape"][axis] for axis in axes) ** -0.5 / 2
            bounds = (1 - reach, 1 + reach)
        return {name: _drawn(spec, rng, bounds) for name, spec in problem.inputs.items()}

    def slack(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]:
        """What rounding can do, found by disturbing each step. It matters at a pole, or where a comparison is close."""
        inexact = [
            own for own in nodes_of(self.formula(problem).results) if own.dtype == F32 and own.function not in _EXACT
        ]

        def disturbed(seed: int, direction: int) -> list[HostArray]:
            rng = np.random.default_rng(seed)
            factors = {node: 1 + direction * _ROUNDING * (rng.choice((-1, 1)) if seed else 1) for node in inexact}
            return self._evaluated(
                problem, inputs, lambda node, value: value * factors[node] if node in factors else value
            )

        runs = [self.references(problem, inputs), *(disturbed(seed, way) for seed in (0, 1) for way in (-1, 1))]
        return [spread(*values) for values in zip(*runs, strict=True)]

    def example(self, pick: Pick) -> dict[str, Any]:
        shape = list(example_shape(pick))
        axes = tuple(axis for axis in range(len(shape)) if pick((True, False))) if pick((True, True, False)) else ()
        if axes and len(shape) <= 3:
            shape[axes[-1]] = pick((shape[axes[-1]], 49, 192, 1031))
        inputs = {
            "x": TensorSpec(shape, pick((F32, F16))),
            "x1": TensorSpec([pick((1, extent, extent)) for extent in shape], pick((F32, F16))),
            "x2": TensorSpec([pick((1, extent)) for extent in shape], pick((BOOL, S32, S64, "u8", "s16", "u32"))),
        }
        x, other, whole = (load(name, spec.dtype) for name, spec in inputs.items())
        elements, rows = _example_results(x, other, whole)
        results = [(result, shape) for result in elements[: len(elements) if axes else 4]]
        results += [(result, [1 if at in axes else own for at, own in enumerate(shape)]) for result in rows if axes]
        chosen = [pick(results) for _ in range(pick((1, 1, 2)))]
        outputs = [TensorSpec(own, pick((F32, F16)) if result.dtype == F32 else result.dtype) for result, own in chosen]
        used = expression.loads_of(result for result, _ in chosen)
        formula = Formula([result for result, _ in chosen], tuple(shape), axes)
        return {"formula": formula, "inputs": {name: inputs[name] for name in used}, "outputs": outputs}


def _example_results(x: Expr, other: Expr, whole: Expr) -> tuple[list[Expr], list[Expr]]:
    """Results for each element, of which the first four have no reduction, and results for each row."""
    counts = cast(whole, S32 if whole.dtype == BOOL else whole.dtype)
    elements = [
        apply("gelu", x * other + 0.5),
        select(cast(whole, BOOL), x, -other),
        x < other,
        apply("max", counts * counts, cast(abs(x) * 20, counts.dtype)),
        formulas.softmax(x + other),
        formulas.standardized(x, 1e-5) * other + cast(whole, F32),
        x - apply("reduce_min", other),
    ]
    rows = [
        apply("sqrt", apply("mean", x * x) + 1),
        apply("reduce_max", x * other),
        apply("reduce_sum", counts + cast(x > 0, counts.dtype)),
        cast(apply("reduce_min", cast(x * 20, S32)), S64),
        apply("reduce_max", x > 1.9),
    ]
    return elements, rows


def _drawn(spec: TensorSpec, rng: np.random.Generator, bounds: tuple[float, float]) -> HostArray:
    """Integers are small, so that equal ones occur, and floats made of them stay beside the others."""
    dtype: DType = spec.dtype
    low, high = bounds if dtype.kind == "f" else (-4 if bounds[0] < 0 else 1, 4)
    return random_array(spec, rng, low, high)
