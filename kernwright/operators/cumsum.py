"""Running sums along an axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.scan import Scan, Scanner, scanners
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import flag
from kernwright.operators.common.lines import AXES, EXAMPLE_NUMBERS, check_lines


class CumSum(Op):
    """Sums along the middle axis. Floats are summed in f32, and integers wrap around."""

    name = "cumsum"
    tensors = ("x",)

    def problem(self, x: TensorSpec, *, exclusive: Any = False, reverse: Any = False) -> Problem:
        check_lines("x", x)
        params = {"exclusive": flag("exclusive", exclusive), "reverse": flag("reverse", reverse)}
        return Problem(self, {"x": x}, TensorSpec(x.shape, x.dtype), params)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        x, way = inputs["x"], -1 if problem.params["reverse"] else 1
        sums = np.cumsum(x[:, ::way], 1, np.float64 if x.dtype.kind == "f" else x.dtype)
        if problem.params["exclusive"]:
            sums = np.concatenate([np.zeros_like(sums[:, :1]), sums[:, :-1]], 1)
        return np.ascontiguousarray(sums[:, ::way])

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        source, target = View.of("x", problem.first_input, AXES), View.of(OUTPUT, problem.output, AXES)
        return [_Sums(scanner) for scanner in scanners(Scan(self.name, source, target, **problem.params), device)]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [name for name, value in problem.params.items() if value]

    def kinship(self, problem: Problem) -> Any:
        x = problem.first_input
        return [x.dtype.name, x.shape[1].bit_length(), x.shape[2] == 1]

    def flops(self, problem: Problem) -> int:
        return problem.output.size

    def example(self, pick: Pick) -> dict[str, Any]:
        length = pick((1, 2, 7, 16, 45, 256, 1031))
        shape = (pick((1, 2, 3)), length, pick((1, 1, 3, 8, 18) if length < 100 else (1, 1, 4)))
        x = TensorSpec(shape, pick(EXAMPLE_NUMBERS))
        return {"x": x, "exclusive": pick((False, True)), "reverse": pick((False, True))}


class _Sums(Algorithm):
    def __init__(self, scanner: Scanner) -> None:
        self.name, self._scanner = scanner.name, scanner

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        return self._scanner.space(device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        scratch, launches = self._scanner.launches(device, config)
        return Plan(buffers_of(problem, *scratch), tuple(launches))
