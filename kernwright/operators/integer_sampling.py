"""Average pooling and linear resizing of 8-bit images, so that a quantized network needs no floats in memory for them.

Both are linear. So they work on the values less their zero point, and leave the scale to the epilogue.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.core.accuracy import spread
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, QUANTIZED, S32, HostArray
from kernwright.core.epilogue import INPUT_ZERO, Epilogue
from kernwright.core.problem import Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype
from kernwright.operators.common.integers import finished

#: More than what f32 arithmetic may lose of a mean of 8-bit values.
_ERROR = 1e-3


class IntegerSampling(Op):
    """Another operator, on an 8-bit image whose zero point is a tensor. Its result is f32."""

    tensors = ("x", INPUT_ZERO)
    takes_epilogue = True

    def __init__(self, plain: Op, **form: Any) -> None:
        """`form` has the parameters that choose the operator's linear form."""
        self.name, self._plain, self._form = f"integer_{plain.name}", plain, form

    def takes(self, params: Mapping[str, Any]) -> bool:
        return all(params.get(name, False) == value for name, value in self._form.items())

    def problem(self, x: TensorSpec, input_zero: TensorSpec, *, layout: Any = "NCHW", **params: Any) -> Problem:
        check_dtype("x", x, QUANTIZED)
        check_dtype(INPUT_ZERO, input_zero, [S32])
        plain = self._plain.problem(TensorSpec(x.shape, F32), layout=layout, **(params | self._form))
        return replace(plain, op=self, inputs={"x": x, INPUT_ZERO: input_zero})

    def _means(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        x, y = (TensorSpec(spec.shape, F32) for spec in (problem.first_input, problem.output))
        plain = Problem(self._plain, {"x": x}, y, problem.params, Epilogue())
        return self._plain.reference(plain, {"x": inputs["x"].astype(F32) - inputs[INPUT_ZERO].astype(F32)})

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        return finished(problem, self._means(problem, inputs), inputs)

    def slack(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]:
        means = self._means(problem, inputs)
        return [spread(*(finished(problem, means + error, inputs) for error in (0, -_ERROR, _ERROR)))]

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return [own for own in self._plain.algorithms(problem, device) if own.name == "direct"]

    def tags(self, problem: Problem) -> Sequence[str]:
        return self._plain.tags(problem)

    def flops(self, problem: Problem) -> int:
        return self._plain.flops(problem)

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Scales near 1 and a small zero point keep most results within an 8-bit output's range."""
        ranges = {name: (0.7, 1) for name, spec in problem.inputs.items() if spec.dtype.kind == "f"}
        ranges |= {"x": (-20, 160), INPUT_ZERO: (1, 9)}
        return {name: random_array(spec, rng, *ranges.get(name, ())) for name, spec in problem.inputs.items()}

    def example(self, pick: Pick) -> dict[str, Any]:
        arguments = self._plain.example(pick)
        return {**arguments, "x": TensorSpec(arguments["x"].shape, pick(QUANTIZED)), INPUT_ZERO: TensorSpec(1, S32)}
