"""Runs of convolutions that one kernel can also compute. Both forms are tuned, and the records say which to run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.epilogue import Addend, Epilogue
from kernwright.core.errors import RefusedError, UnsupportedError
from kernwright.core.problem import OUTPUT, Problem
from kernwright.core.records import Record
from kernwright.graph.choices import Chosen, choices_of, records_of
from kernwright.graph.passes.lowering import Schedule, Step
from kernwright.graph.passes.places import Place
from kernwright.operators import ALL_OPERATORS, conv_block, excitation
from kernwright.operators.block_tiles import DEPTHWISE, EXPAND
from kernwright.operators.common.windows import Window
from kernwright.operators.conv_block import ConvBlock, dwarfs_its_weights
from kernwright.operators.excitation import SQUEEZE, Excitation

_GATE, _PROJECT, _POOL, _EXCITE = "gate", "project", "pool", "excite"
_FORMS = (
    (EXPAND, DEPTHWISE, _PROJECT),
    (EXPAND, DEPTHWISE),
    (DEPTHWISE, _PROJECT),
    (_POOL, SQUEEZE, _EXCITE, _GATE),
    (_POOL, SQUEEZE, _EXCITE),
    (_GATE, _PROJECT),
)
#: About what a launch takes to wake a CPU's threads. It is in every record, but a persistent kernel spares it.
_WAKING_SECONDS = 8e-6


class Block(NamedTuple):
    parts: Sequence[Step]
    fused: Step


def with_blocks(schedule: Schedule, device: DeviceInfo, chosen: Chosen | None = None) -> Schedule:
    """With each block in the form that is faster on this device."""
    blocks = list(blocks_of(schedule))
    records = records_of((step.problem for block in blocks for step in (*block.parts, block.fused)), device)
    faster = (block for block in blocks if _is_faster(block, records, device))
    fused = {step: own.fused for own in faster if _can_run(own.fused.problem, device, chosen) for step in own.parts}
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
        spared = _WAKING_SECONDS * (len(parts) - 1) * device.has(Feature.PERSISTENT_KERNELS)
        return own is not None and own.seconds < sum(record.seconds for record in parts if record) - spared
    return is_likely_faster(block.fused.problem, device)


def is_likely_faster(problem: Problem, device: DeviceInfo) -> bool:
    """Than the separate layers, where neither has been timed."""
    if problem.op.name == Excitation.name:
        return excitation.is_likely_faster(problem, device)
    return conv_block.is_likely_faster(problem, device)


def _has_a_config(problem: Problem, device: DeviceInfo) -> bool:
    try:
        return len(problem.inputs) < (device.max_buffers or 100) and bool(Variants(problem, device).default)
    except UnsupportedError:
        return False


def _can_run(problem: Problem, device: DeviceInfo, chosen: Chosen | None) -> bool:
    try:
        return len(problem.inputs) < (device.max_buffers or 100) and bool(choices_of([problem], device, chosen))
    except (UnsupportedError, RefusedError):
        return False


def blocks_of(schedule: Schedule) -> Iterator[Block]:
    """From the first step on, the first form that starts at each. None overlap."""
    steps, position = schedule.steps, 0
    uses = Counter(place.storage for step in steps for place in step.places.values())

    def feeds(step: Step, later: Step) -> bool:
        place, gated = step.places[OUTPUT], _gate_of(later)
        read = gated[1] if gated else later.places["x"]
        return place.storage.role == "scratch" and uses[place.storage] == 2 and place == read

    while position < len(steps):
        runs = ((form, steps[position : position + len(form)]) for form in _FORMS if _starts(form, steps[position:]))
        form, run = next(((form, run) for form, run in runs if all(map(feeds, run, run[1:]))), ((), ()))
        if run:
            yield Block(run, (_excitation if _POOL in form else _conv_block)(dict(zip(form, run, strict=True))))
        position += len(run) or 1


def _starts(form: Sequence[str], steps: Sequence[Step]) -> bool:
    tests = {
        **dict.fromkeys((EXPAND, SQUEEZE), _is_expansion),
        DEPTHWISE: _is_depthwise,
        _PROJECT: _is_pointwise,
        _POOL: _is_global_mean,
        _EXCITE: _is_excitation,
        _GATE: _gate_of,
    }
    stages = dict(zip(form, steps, strict=False))
    if len(stages) < len(form) or not all(tests[name](own) and own.problem.output.size for name, own in stages.items()):
        return False
    if _POOL not in form:
        return True
    image, after = stages[_POOL].places["x"], steps[len(form) : len(form) + 1]
    if image.map.shape[-1] != stages[_EXCITE].problem.output.shape[-1]:
        return False
    if not (gated := _GATE in form and _gate_of(stages[_GATE])):
        return True
    # A large image is better left as it is, and its gate applied to the weights that come next.
    return gated[0] == image and not any(_is_pointwise(own) and dwarfs_its_weights(own.problem.output) for own in after)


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


def _is_global_mean(step: Step) -> bool:
    problem = step.problem
    return problem.op.name == "reduce_mean" and (problem.params["axes"], problem.output.ndim) == ((1, 2), 4)


def _is_excitation(step: Step) -> bool:
    return _is_pointwise(step) and set(step.problem.epilogue.operands) <= {"bias"}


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


def _conv_block(stages: Mapping[str, Step]) -> Step:
    problems: dict[str, Any] = {stage: step.problem for stage, step in stages.items()}
    places = _places(stages, (EXPAND, DEPTHWISE))
    if gated := _GATE in stages and _gate_of(stages[_GATE]):
        places["x"], places[_GATE] = gated
        project = problems[_PROJECT]
        problems = {_GATE: gated[1].spec, _PROJECT: replace(project, inputs={**project.inputs, "x": gated[0].spec})}
    return _fused(stages, ALL_OPERATORS[ConvBlock.name].problem(**problems), places)


def _excitation(stages: Mapping[str, Step]) -> Step:
    problems = {stage: stages[stage].problem for stage in (SQUEEZE, _EXCITE)}
    gated = stages[_GATE].problem.output if _GATE in stages else None
    problem = ALL_OPERATORS[Excitation.name].problem(x=stages[_POOL].problem.first_input, gated=gated, **problems)
    return _fused(stages, problem, _places(stages, (SQUEEZE,)))


def _places(stages: Mapping[str, Step], inner: Sequence[str]) -> dict[str, Place]:
    """The first stage's input and the last one's output. The `inner` stages' own tensors take their stage's name."""
    places = {
        f"{stage}_{name}" if stage in inner else name: place
        for stage, step in stages.items()
        for name, place in step.places.items()
    }
    first, *_, last = (step.places for step in stages.values())
    return places | {name: own[name] for name, own in (("x", first), (OUTPUT, last)) if name in own}


def _fused(stages: Mapping[str, Step], problem: Problem, places: Mapping[str, Place]) -> Step:
    last = list(stages.values())[-1]
    return replace(last, problem=problem, places={name: places[name] for name in (*problem.inputs, OUTPUT)})
