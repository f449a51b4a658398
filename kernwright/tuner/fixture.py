"""The data that candidates are tried on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec


@dataclass(frozen=True)
class Fixture:
    """Inputs and the right answer, with the specs that say how they lie on the device: the inputs', then the output's."""

    inputs: Mapping[str, HostArray]
    expected: HostArray
    specs: tuple[TensorSpec, ...]
    tolerance: float

    @staticmethod
    def of(problem: Problem, seed: int = 0) -> "Fixture":
        inputs = problem.op.tuning_inputs(problem, np.random.default_rng(seed))
        specs = (*problem.inputs.values(), problem.output)
        return Fixture(inputs, problem.op.reference(problem, inputs), specs, problem.op.tolerance(problem))


def shippable(problem: Problem) -> Problem | Fixture:
    """What to send to a worker. It can make a built-in operator's data itself, but cannot call a user's reference."""
    return problem if problem.op.built_in else Fixture.of(problem)
