"""Joins the plans of a network's layers into one. Its buffers are numbered, so no name from a model is in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.persistent import with_persistent_kernels
from kernwright.codegen.watchdog import submission_limit
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray, unsigned
from kernwright.core.errors import UnsupportedError
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.tensor import TensorSpec
from kernwright.graph.choices import Chosen, choices_of
from kernwright.graph.passes.blocks import with_blocks
from kernwright.graph.passes.lowering import Schedule, Step
from kernwright.graph.passes.memory import shared_memory
from kernwright.graph.passes.places import Place, Storage
from kernwright.runtime.choice import Choice

_WORD = unsigned(4)


class Layer(NamedTuple):
    step: Step
    choice: Choice
    #: Its positions among the launches that run in each call.
    launches: range


@dataclass(frozen=True)
class Program:
    """A whole network for one device, as plain data."""

    layout: str
    plan: Plan
    #: The values of the plan's buffers of that role.
    weights: dict[str, HostArray]
    layers: tuple[Layer, ...]
    #: The name of the buffer that holds each storage, from its start.
    holders: dict[Storage, str]


def link(schedule: Schedule, device: DeviceInfo, chosen: Chosen | None = None) -> Program:
    schedule = with_blocks(schedule, device, chosen)
    # What is too large without the layers' own buffers is refused before anything is rendered.
    _check_fits(_Linker(schedule, [step.places for step in schedule.steps]).buffers, device)
    choices = choices_of((step.problem for step in schedule.steps), device, chosen)
    places = [{**step.places, **_own_scratch(choices[step.problem].plan)} for step in schedule.steps]
    linker = _Linker(schedule, places)
    layers = [linker.add(step, choices[step.problem], own) for step, own in zip(schedule.steps, places, strict=True)]
    _check_fits(linker.buffers, device)
    plan = Plan(tuple(linker.buffers), (*linker.once, *_in_submissions(linker.each_call, layers, device)))
    return Program(schedule.layout, plan, linker.weights, tuple(layers), linker.holders)


def persistent_plan(program: Program, device: DeviceInfo) -> Plan:
    return with_persistent_kernels(program.plan, device, whole=("scratch", "weights", "prepared", "table"))


def _in_submissions(launches: Sequence[Launch], layers: Sequence[Layer], device: DeviceInfo) -> list[Launch]:
    """A watchdog times a whole submission, so one ends before a layer would make it too long."""
    ends, held = set(), 0.0
    for layer in layers:
        work = layer.step.problem.op.work(layer.step.problem)
        if held + work > submission_limit(device):
            ends.add(layer.launches.start - 1)
            held = 0.0
        held += work
    return [replace(launch, flush=True) if at in ends else launch for at, launch in enumerate(launches)]


def _own_scratch(plan: Plan) -> dict[str, Place]:
    return {buffer.name: Place.of(Storage("scratch", buffer.spec)) for buffer in plan.with_role("scratch")}


class _Linker:
    def __init__(self, schedule: Schedule, places: Sequence[Mapping[str, Place]]) -> None:
        self.buffers: list[Buffer] = []
        self.once: list[Launch] = []
        self.each_call: list[Launch] = []
        self.weights: dict[str, HostArray] = {}
        self._counts: Counter[str] = Counter()
        self._views: dict[Place, str] = {}
        ends = (*schedule.inputs, *schedule.outputs)
        self.holders = {storage: self._named(Buffer("", storage.role, storage.spec)) for storage in ends}
        uses = [[place.storage for place in own.values()] for own in places]
        sizes, blocks = shared_memory(uses)
        names = [self._named(Buffer("", "scratch", TensorSpec(ceil_div(size, 4), _WORD))) for size in sizes]
        self.holders.update({storage: names[block] for storage, block in blocks.items()})
        for storage in (storage for storages in uses for storage in storages):
            if storage.data is not None and storage not in self.holders:
                self.holders[storage] = self._named(Buffer("", "weights", storage.spec))
                self.weights[self.holders[storage]] = storage.data

    def add(self, step: Step, choice: Choice, places: dict[str, Place]) -> Layer:
        names = {
            buffer.name: self._view(places[buffer.name]) if buffer.name in places else self._named(buffer)
            for buffer in choice.plan.buffers
        }
        first = len(self.each_call)
        for launch in choice.plan.launches:
            arguments = tuple(replace(argument, buffer=names[argument.buffer]) for argument in launch.arguments)
            (self.once if launch.once else self.each_call).append(replace(launch, arguments=arguments))
        return Layer(step, choice, range(first, len(self.each_call)))

    def _view(self, place: Place) -> str:
        holder = self.holders[place.storage]
        # A kernel has its strides built in, so a tensor that starts where its holder does needs only the same type.
        if place.storage.role != "scratch" and place.start == 0:
            return holder
        if place not in self._views:
            self._views[place] = self._named(Buffer("", "view", place.spec, base=holder, start=place.start))
        return self._views[place]

    def _named(self, buffer: Buffer) -> str:
        self.buffers.append(replace(buffer, name=f"{buffer.role}{self._counts[buffer.role]}"))
        self._counts[buffer.role] += 1
        return self.buffers[-1].name


def _check_fits(buffers: list[Buffer], device: DeviceInfo) -> None:
    sizes = [buffer.spec.nbytes for buffer in buffers if buffer.role != "view"]
    if 0 < device.max_buffer < max(sizes, default=0):
        need = f"its largest tensor takes {max(sizes):,} bytes, and the limit for one buffer is {device.max_buffer:,}"
    elif 0 < device.memory < sum(sizes):
        need = f"it takes {sum(sizes):,} bytes, and the device's memory is {device.memory:,}"
    else:
        return
    raise UnsupportedError(f"the model is too large for {device.name}: {need}; try a smaller batch or input, or f16")
