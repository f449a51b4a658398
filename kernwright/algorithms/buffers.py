"""From a problem's tensors to a plan's buffers and a kernel's views."""

from collections.abc import Sequence
from dataclasses import replace

from kernwright.codegen.output import MULTIPLIERS, SHIFTS
from kernwright.codegen.view import View, Views
from kernwright.core.dtypes import QUANTIZED, S32
from kernwright.core.epilogue import INPUT_ZERO, WEIGHT_ZERO
from kernwright.core.plan import Buffer
from kernwright.core.problem import OUTPUT, Problem
from kernwright.core.tensor import TensorSpec


def buffers_of(problem: Problem, *extra: Buffer) -> tuple[Buffer, ...]:
    inputs = (Buffer(name, "input", spec) for name, spec in problem.inputs.items())
    outputs = (Buffer(name, "output", spec) for name, spec in problem.outputs.items())
    tables = (Buffer(name, "table", problem.specs[name], tuple(own.tolist())) for name, own in problem.tables.items())
    return (*inputs, *outputs, *tables, *_tables(problem), *extra)


def output_views(problem: Problem, axes: Sequence[str]) -> Views:
    """The output, and everything that its epilogue reads, under the output's own axis names."""
    views, along, specs = {}, dict(problem.epilogue.axes), problem.specs
    for name in (*problem.epilogue.operands, *(name for name in (INPUT_ZERO, WEIGHT_ZERO) if name in specs)):
        spec = specs[name]
        view = View.of(name, spec, [axes[along[name]]] if name in along else axes)
        views[name] = view if name in along or spec.shape == problem.output.shape else view.broadcast()
    if steps := problem.epilogue.requantization:
        views.update({table.name: View.of(table.name, table.spec, [axes[steps.axis]]) for table in _tables(problem)})
    return {**views, OUTPUT: View.of(OUTPUT, problem.output, axes)}


def sampling_views(problem: Problem, axes: Sequence[str]) -> Views:
    """With `x`, for a kernel that computes in floats. An 8-bit `x` is converted, after its zero point is taken off."""
    views, x = output_views(problem, axes), View.of("x", problem.first_input, axes)
    return {"x": replace(x, as_float=x.dtype in QUANTIZED, zero=views.get(INPUT_ZERO)), **views}


def _tables(problem: Problem) -> list[Buffer]:
    steps = problem.epilogue.requantization
    if steps is None or len(steps.multipliers) == 1:
        return []
    spec = TensorSpec(len(steps.multipliers), S32)
    return [Buffer(MULTIPLIERS, "table", spec, steps.multipliers), Buffer(SHIFTS, "table", spec, steps.shifts)]
