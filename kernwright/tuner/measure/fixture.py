"""The data that candidates are tried on."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec


@dataclass(frozen=True)
class Fixture:
    """Inputs and the right answer, with the specs that say how they lie on the device, the output's last."""

    inputs: Mapping[str, HostArray]
    expected: HostArray
    specs: tuple[TensorSpec, ...]
    tolerance: float
    #: The kernels are the package's own, and so are spared the checks that are slow on large tensors.
    trusted: bool = True

    @staticmethod
    def of(problem: Problem, seed: int = 0) -> "Fixture":
        inputs = problem.op.tuning_inputs(problem, np.random.default_rng(seed))
        specs = (*problem.inputs.values(), problem.output)
        expected = problem.op.reference(problem, inputs)
        return Fixture(inputs, expected, specs, problem.op.tolerance(problem), problem.op.built_in)

    def mark(self) -> str:
        """Changes when the data, the answer or the tolerance does."""
        content = hashlib.sha256(repr(self.tolerance).encode())
        for array in (*self.inputs.values(), self.expected):
            content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return content.hexdigest()[:16]
