"""The data that candidates are tried on."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec


class Answer(NamedTuple):
    """What one output must hold, and how it lies on the device."""

    expected: HostArray
    spec: TensorSpec
    tolerance: float
    #: How far each element may be off beyond the tolerance.
    slack: HostArray | None = None


@dataclass(frozen=True)
class Fixture:
    inputs: Mapping[str, HostArray]
    #: How the inputs lie on the device.
    input_specs: tuple[TensorSpec, ...]
    answers: tuple[Answer, ...]
    #: The kernels are the package's own, and so are spared the checks that are slow on large tensors.
    trusted: bool = True

    @staticmethod
    def of(problem: Problem, seed: int = 0) -> "Fixture":
        op, specs = problem.op, list(problem.outputs.values())
        inputs = op.tuning_inputs(problem, np.random.default_rng(seed))
        tolerances = [op.tolerance(replace(problem, output=spec)) for spec in specs]
        slacks: Sequence[HostArray | None] = op.slack(problem, inputs) or [None] * len(specs)
        answers = map(Answer, op.references(problem, inputs), specs, tolerances, slacks)
        return Fixture(inputs, tuple(problem.inputs.values()), tuple(answers), op.built_in)

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in (*self.input_specs, *(answer.spec for answer in self.answers)))

    def mark(self) -> str:
        """Changes when the data, the answer or the tolerance does."""
        content = hashlib.sha256(repr(self.answers[0].tolerance).encode())
        for array in (*self.inputs.values(), *(answer.expected for answer in self.answers)):
            content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return content.hexdigest()[:16]
