"""What a recurrent operator computes: a cell, as stages of one product and some expressions, repeated over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.expression import Expr, evaluate, loads_of
from kernwright.core.problem import Problem

#: The state that each step also writes to the output.
HIDDEN = "hidden"


def projection(gate: int) -> str:
    """The name under which an expression reads a gate's part of x."""
    return f"x{gate}"


def recurrent_sum(gate: int) -> str:
    """The name under which an expression reads a gate's part of its stage's product."""
    return f"sum{gate}"


class Stage(NamedTuple):
    """Multiplies the value `source` by the weights of some gates, and then assigns the results, one after the other."""

    source: str
    gates: range
    results: Mapping[str, Expr]


@dataclass(frozen=True)
class Recurrence:
    """A sequence stops at its length: later outputs are zero. If the length is 0, so are its last states."""

    problem: Problem
    #: The stages of each direction. They differ only in their expressions.
    cells: Sequence[Sequence[Stage]]
    backwards: Sequence[bool]
    #: The values that pass from step to step, in the order of the outputs. Inputs of these names start them.
    states: Sequence[str]
    #: The inputs that hold constants of the cell, with a name for each part of H.
    vectors: Mapping[str, Sequence[str]]

    @property
    def extents(self) -> dict[str, int]:
        """Time, direction, batch and hidden unit."""
        return dict(zip("tdbj", self.problem.output.shape, strict=True))

    @property
    def stages(self) -> Sequence[Stage]:
        return self.cells[0]

    @property
    def variables(self) -> list[str]:
        """The states, and what one stage leaves for the next."""
        return list(dict.fromkeys([*self.states, *(name for stage in self.stages for name in stage.results)]))

    def reads(self, stage: int) -> list[str]:
        return list(loads_of(self.stages[stage].results.values()))

    def evaluate(self, inputs: Mapping[str, HostArray]) -> list[HostArray]:
        """The reference: y, and then the last states."""
        each = [self._evaluate_direction(inputs, direction) for direction in range(len(self.cells))]
        return [np.stack(parts, axis=-3) for parts in zip(*each, strict=True)]

    def _evaluate_direction(self, inputs: Mapping[str, HostArray], direction: int) -> list[HostArray]:
        steps, _, batch, size = self.problem.output.shape
        lengths, rows = np.clip(inputs.get("lengths", np.full(batch, steps)), 0, steps), np.arange(batch)
        weights, y = inputs["weights"][direction].astype(np.float64), np.zeros((steps, batch, size))
        values = {name: np.zeros((batch, size)) for name in self.variables}
        for name in set(self.states) & set(inputs):
            values[name][lengths > 0] = inputs[name][direction, lengths > 0]
        for name, parts in self.vectors.items():
            values.update(zip(parts, inputs[name][direction].reshape(len(parts), size), strict=True))
        for step in range(steps):
            running = step < lengths
            times = np.where(running & self.backwards[direction], lengths - 1 - step, step)
            x = inputs["x"][times, rows, direction]
            for stage in self.cells[direction]:
                for gate in stage.gates:
                    columns = slice(gate * size, (gate + 1) * size)
                    values[projection(gate)] = x[:, columns]
                    values[recurrent_sum(gate)] = values[stage.source] @ weights[:, columns]
                for name, result in stage.results.items():
                    values[name] = np.where(running[:, None], evaluate([result], values)[0], values[name])
            y[times, rows] = np.where(running[:, None], values[HIDDEN], 0)
        return [y, *(values[name] for name in self.states)]
