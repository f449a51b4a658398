"""The problem that a node poses, once its tensors have places."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernwright.core.epilogue import split_activation
from kernwright.core.errors import InvalidArgumentError
from kernwright.core.expression import CONSTANT, LOAD, Expr, load, loads_of, substituted
from kernwright.core.problem import OUTPUT, Op, Problem
from kernwright.graph.index_map import IndexMap
from kernwright.graph.passes.places import Place
from kernwright.operators import ALL_OPERATORS
from kernwright.operators.common.activations import as_argument
from kernwright.operators.common.formulas import Formula, FormulaOp

#: A problem, and the places of its tensors by its names for them.
Posed = tuple[Problem, dict[str, Place]]


def call_problem(
    op: Op,
    inputs: Mapping[str, Place],
    outputs: Sequence[Place],
    params: Mapping[str, Any],
    epilogue: Expr | None = None,
) -> Posed | None:
    """None if the operator would give its outputs other shapes, as when every input is collapsed along an axis."""
    operands = [name for name in loads_of([epilogue] if epilogue else []) if name in inputs]
    problem = op.problem(**{name: place.spec for name, place in inputs.items() if name not in operands}, **params)
    if [spec.shape for spec in problem.outputs.values()] != [place.map.shape for place in outputs]:
        return None
    written = dict(zip(problem.outputs, outputs, strict=True))
    problem = replace(
        problem,
        inputs={**problem.inputs, **{name: inputs[name].spec for name in operands}},
        output=written[OUTPUT].spec,
        more_outputs={name: written[name].spec for name in problem.more_outputs},
        epilogue=problem.epilogue.then(epilogue) if epilogue else problem.epilogue,
        constants=tuple(name for name in op.packable if name in inputs and inputs[name].storage.role == "weights"),
    )
    return problem, {**{name: inputs[name] for name in problem.inputs}, **written}


def public_problem(formula: Formula, inputs: Mapping[str, Place], outputs: Sequence[Place]) -> Posed | None:
    """The call of a public operator that computes the same, if there is one. They then share their tuning records."""
    for name, params in _guesses(formula, outputs[0]) if len(outputs) == 1 else ():
        op = ALL_OPERATORS[name]
        assert isinstance(op, FormulaOp)
        names = dict(zip(inputs, op.tensors, strict=False))
        try:
            posed = call_problem(op, {new: inputs[old] for old, new in names.items()}, outputs, params)
        except InvalidArgumentError:
            continue
        if posed is None or len(names) < len(inputs):
            continue
        own, ending = op.formula(posed[0]), posed[0].epilogue.activation
        results = substituted(formula.results, {old: load(new) for old, new in names.items()})
        typed = name == "cast" or outputs[0].dtype == posed[0].first_input.dtype
        if typed and results == [ending.of(own.results[0]) if ending else own.results[0]] and own[1:] == formula[1:]:
            return posed
    return None


def _guesses(formula: Formula, output: Place) -> Iterator[tuple[str, dict[str, Any]]]:
    result = formula.results[0]
    if formula.axes:
        yield ("reduce_mean", {"axes": formula.axes}) if result.is_reduction else ("softmax", {"axis": formula.axes[0]})
    elif result.function == LOAD:
        yield "cast", {"dtype": output.dtype}
    else:
        result, activation = split_activation(result)
        params = {"activation": as_argument(activation)}
        for function, name in (("add", "shift"), ("mul", "scale")):
            if result.function == function and result.operands[1].function == CONSTANT:
                result, params[name] = result.operands[0], result.operands[1].value
        yield "elementwise", {**params, "function": result.function if result.operands else "identity"}


def fused_problem(formula: Formula, inputs: Mapping[str, Place], outputs: Sequence[Place]) -> Posed:
    """The views have the formula's shape, with its axes in memory order. Those that all of them allow are merged."""
    shape, axes = list[int](), list[int]()
    views = [place.map.expanded(formula.shape).strides for place in (*inputs.values(), *outputs)]
    kept: list[int] = []
    for axis, extent in enumerate(formula.shape):
        if extent == 1:
            continue
        alike = kept and (kept[-1] in formula.axes) == (axis in formula.axes)
        if alike and all(strides[kept[-1]] == extent * strides[axis] for strides in views):
            shape[-1], kept[-1] = shape[-1] * extent, axis
        else:
            axes += [len(shape)] * (axis in formula.axes)
            shape.append(extent)
            kept.append(axis)

    def merged(place: Place) -> Place:
        strides = [place.map.strides[axis] for axis in kept]
        return Place(place.storage, IndexMap.strided(shape, strides, place.map.offset).collapsed())

    read, written = {name: merged(place) for name, place in inputs.items()}, list(map(merged, outputs))
    problem = ALL_OPERATORS["fused"].problem(
        formula=Formula(formula.results, tuple(shape), tuple(axes)),
        inputs={name: place.spec for name, place in read.items()},
        outputs=[place.spec for place in written],
    )
    return problem, {**read, **dict(zip(problem.outputs, written, strict=True))}
