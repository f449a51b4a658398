"""Runs of convolutions that one kernel can also compute. Both forms are tuned, and the records say which to run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import DeviceInfo
from kernwright.core.epilogue import Addend, Epilogue
from kernwright.core.errors import RefusedError, UnsupportedError
from kernwright.core.problem import OUTPUT, Problem
from kernwright.core.records import Record
from kernwright.graph.choices import choices_of, records_of
from kernwright.graph.passes.lowering import Schedule, Step
from kernwright.graph.passes.places import Place
from kernwright.operators import ALL_OPERATORS
from kernwright.operators.block_tiles import DEPTHWISE, EXPAND
from kernwright.operators.common.windows import Window
from kernwright.operators.conv_block import ConvBlock, is_likely_faster

_GATE = "gate"


class Block(NamedTuple):
    parts: Sequence[Step]
    fused: Step


def with_blocks(schedule: Schedule, device: DeviceInfo) -> Schedule:
    """With each block in the form that is faster on this device."""
    blocks = list(blocks_of(schedule))
    records = records_of((step.problem for block in blocks for step in (*block.parts, block.fused)), device)
    chosen = [block for block in blocks if _is_faster(block, records, device)]
    fused = {step: block.fused for block in chosen for step in block.parts}
    return replace(schedule, steps=tuple(dict.fromkeys(fused.get(step, step) for step in schedule.steps)))


def steps_to_tune(schedule: Schedule, device: DeviceInfo | None) -> list[Step]:
    """Each block in both forms, the fused one first. Without a device, no block is checked against any limits."""
    runnable = (own for own in blocks_of(schedule) if device is None or _has_a_config(own.fused.problem, device))
    fused = {block.parts[0]: block.fused for block in runnable}
    return [own for step in schedule.steps for own in (fused.get(step), step) if own]


def _is_faster(block: Block, records: Mapping[Problem, Record], device: DeviceInfo) -> bool:
    """Layers that are all tuned stay until their block has been tuned too."""
    own, parts = records.get(block.fused.problem), [records.get(step.problem) for step in block.parts]
    if all(parts):
        faster = own is not None and own.seconds < sum(record.seconds for record in parts if record)
    else:
        faster = is_likely_faster(block.fused.problem, device)
    return faster and _can_run(block.fused.problem, device)


def _has_a_config(problem: Problem, device: DeviceInfo) -> bool:
    try:
        return len(problem.inputs) < (device.max_buffers or 100) and bool(Variants(problem, device).default)
    except UnsupportedError:
        return False


def _can_run(problem: Problem, device: DeviceInfo) -> bool:
    try:
        return len(problem.inputs) < (device.max_buffers or 100) and bool(choices_of([problem], device))
    except (UnsupportedError, RefusedError):
        return False


def blocks_of(schedule: Schedule) -> Iterator[Block]:
    """From the first step on, the longest that start at each. None overlap."""
    steps, position = schedule.steps, 0
    uses = Counter(place.storage for step in steps for place in step.places.values())

    def feeds(step: Step, later: Step) -> bool:
        place = step.places[OUTPUT]
        return place.storage.role == "scratch" and uses[place.storage] == 2 and place == later.places["x"]

    while position < len(steps):
        forms = ((EXPAND, DEPTHWISE), (DEPTHWISE,), (_GATE,))
        runs = ((form, steps[position : position + len(form) + 1]) for form in forms)
        form, run = next(
            ((form, run) for form, run in runs if _matches(form, run) and all(map(feeds, run, run[1:]))), ((), ())
        )
        if run:
            yield Block(run, _fused(dict(zip(form, run, strict=False)), run[-1]))
        position += len(run) or 1


def _matches(form: Sequence[str], run: Sequence[Step]) -> bool:
    tests = {EXPAND: _is_expansion, DEPTHWISE: _is_depthwise, _GATE: _gate_of}
    whole = len(run) == len(form) + 1 and _is_pointwise(run[-1]) and run[-1].problem.output.size > 0
    return whole and all(tests[stage](step) for stage, step in zip(form, run, strict=False))


def _is_conv(step: Step) -> bool:
    problem = step.problem
    return problem.op.name == "conv2d" and problem.params["layout"] == "NHWC" and problem.first_input.dtype.kind == "f"


def _is_pointwise(step: Step) -> bool:
    plain = Window((1, 1), (1, 1), (1, 1), (0, 0, 0, 0))
    return _is_conv(step) and step.problem.params["groups"] == 1 and Window.of(step.problem) == plain


def _has_plain_epilogue(problem: Problem) -> bool:
    bias = [Addend("bias", axis=-1)] * ("bias" in problem.inputs)
    return problem.epilogue == Epilogue.of(addends=bias, activation=problem.epilogue.activation)


def _is_expansion(step: Step) -> bool:
    return _is_pointwise(step) and _has_plain_epilogue(step.problem)


def _is_depthwise(step: Step) -> bool:
    problem = step.problem
    channels = problem.output.shape[-1:]
    return (
        _is_conv(step)
        and channels == problem.first_input.shape[-1:] == (problem.params["groups"],)
        and _has_plain_epilogue(problem)
    )


def _gate_of(step: Step) -> tuple[Place, Place] | None:
    """The image and its gate, if the step multiplies the two."""
    problem = step.problem
    if problem.op.name != "elementwise" or problem.output.ndim != 4 or len(problem.inputs) != 2:
        return None
    product = problem.op.problem(*problem.inputs.values(), function="mul")
    gate, image = sorted((step.places[name] for name in problem.inputs), key=lambda place: place.map.size)
    images, _, _, channels = problem.output.shape
    fits = (image.map.shape, gate.map.shape) == (problem.output.shape, (images, 1, 1, channels))
    return (image, gate) if fits and (product.params, product.epilogue) == (problem.params, problem.epilogue) else None


def _fused(stages: Mapping[str, Step], last: Step) -> Step:
    op, places = ALL_OPERATORS[ConvBlock.name], dict(last.places)
    if gated := _GATE in stages and _gate_of(stages[_GATE]):
        places["x"], places[_GATE] = gated
        project = replace(last.problem, inputs={**last.problem.inputs, "x": places["x"].spec})
        problem = op.problem(gate=places[_GATE].spec, project=project)
    else:
        places |= {f"{stage}_{name}": place for stage, step in stages.items() for name, place in step.places.items()}
        places["x"] = next(iter(stages.values())).places["x"]
        problem = op.problem(**{stage: step.problem for stage, step in stages.items()}, project=last.problem)
    return replace(last, problem=problem, places={name: places[name] for name in (*problem.inputs, OUTPUT)})
