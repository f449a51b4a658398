"""The k largest or smallest elements along an axis, in order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.arrangement import innermost
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.sorting import LONGEST_ROW, Sort, Sorter, keyed_view, sorters
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import S64, HostArray
from kernwright.core.errors import invalid
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, MultiOutputOp, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import flag, integer
from kernwright.operators.common.lines import AXES, EXAMPLE_NUMBERS, check_lines

INDICES = "indices"


class TopK(MultiOutputOp):
    """Gives values and int64 indices along the middle axis. The lower index wins a tie, and NaN is the largest."""

    name = "top_k"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, k: Any, largest: Any = True) -> Problem:
        check_lines("x", x)
        outer, length, inner = x.shape
        params = {"k": integer("k", k, 0), "largest": flag("largest", largest)}
        if length > LONGEST_ROW:
            raise invalid("the shape of x", x.shape, "at most 2**30 elements on the middle axis")
        if params["k"] > length:
            raise invalid("k", k, f"at most {length}, the extent of the middle axis of x")
        shape = (outer, params["k"], inner)
        more = {INDICES: TensorSpec(shape, S64)}
        return Problem(self, {"x": x}, TensorSpec(shape, x.dtype), params, more_outputs=more)

    def references(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]:
        x = inputs["x"]
        order = stable_order(x, problem.params["largest"], 1)[:, : problem.params["k"]]
        return [np.take_along_axis(x, order, 1), order.astype(S64)]

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        x = View.of("x", problem.first_input, AXES)
        views = {
            "values": keyed_view(x),
            OUTPUT: keyed_view(View.of(OUTPUT, problem.output, AXES)),
            "positions": View.of(INDICES, problem.more_outputs[INDICES], AXES),
        }
        outer, length, inner = problem.first_input.shape
        sort = Sort(
            self.name,
            {"outer": outer, "inner": inner},
            length,
            problem.params["k"],
            "sorting/values.jinja",
            views,
            {"dtype": x.dtype, "largest": problem.params["largest"], "floor_key": None},
            sink="ops/top_k.jinja",
            words=4 if x.itemsize == 8 else 2,
            contiguous=innermost(x) == "n",
        )
        return [_Selection(sorter) for sorter in sorters(sort, device)]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"{'largest' if problem.params['largest'] else 'smallest'}{problem.params['k']}"]

    def kinship(self, problem: Problem) -> Any:
        x = problem.first_input
        return [x.itemsize, problem.params["k"].bit_length(), x.shape[1].bit_length(), x.shape[2] == 1]

    def tolerance(self, problem: Problem) -> float:
        return 0.0

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """A third of the elements repeat another of their line, and a few are the type's special values."""
        spec = problem.first_input
        x = random_array(spec, rng)
        if spec.dtype.kind == "f":
            special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], spec.dtype)
        else:
            limits = np.iinfo(spec.dtype)
            special = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max], spec.dtype)
        rare = rng.random(x.shape) < min(0.2, problem.params["k"] / (2 * spec.shape[1] + 1))
        x[rare] = rng.choice(special, int(rare.sum()))
        return {"x": np.where(rng.random(x.shape) < 1 / 3, rng.permuted(x, axis=1), x)}

    def example(self, pick: Pick) -> dict[str, Any]:
        length = pick((1, 2, 8, 13, 64, 100, 333))
        x = TensorSpec((pick((1, 2, 3)), length, pick((1, 1, 3))), pick(EXAMPLE_NUMBERS))
        return {"x": x, "k": min(pick((1, 2, 5, 20, 70, length)), length), "largest": pick((True, False))}


def stable_order(x: HostArray, descending: bool, axis: int) -> HostArray:
    """Equal elements keep their order either way. NumPy sorts NaN last."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    from_the_end = np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    return np.asarray(x.shape[axis] - 1 - from_the_end)


class _Selection(Algorithm):
    def __init__(self, sorter: Sorter) -> None:
        self.name, self._sorter = sorter.name, sorter

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        return self._sorter.space(device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        scratch, launches = self._sorter.launches(device, config)
        return Plan(buffers_of(problem, *scratch), tuple(launches))
