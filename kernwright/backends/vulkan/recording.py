"""Launches as command buffers, which are recorded once for each set of arguments and then only submitted."""

import ctypes
import functools
import itertools
import math
import struct
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kernwright.backends import shader_device
from kernwright.backends.device import Launcher
from kernwright.backends.shader_device import bound_arguments, bound_range, check_local_size, textured_bindings
from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.batching import Batcher
from kernwright.backends.vulkan.features import COMPUTE_STAGE
from kernwright.backends.vulkan.memory import Block
from kernwright.backends.vulkan.pipeline import Pipeline
from kernwright.backends.vulkan.queue import COMPUTE, Queue
from kernwright.backends.vulkan.structs import array
from kernwright.codegen.dialect import round_up
from kernwright.core.plan import Launch
from kernwright.core.tensor import MAX_ALIGNMENT

_COMPUTE_BIND_POINT = 1
_TIMESTAMP_QUERY, _ALL_COMMANDS, _WAIT_FOR_64_BITS = 2, 0x10000, 0x3
_RECORDINGS_KEPT = 32
#: R16G16B16A16_SFLOAT and R32G32B32A32_SFLOAT, by the size of an element.
_TEXEL_FORMATS = {2: 97, 4: 109}

#: A block, the start and size of the bytes that a shader sees there, and the tensor's offset in those, in elements.
Binding = tuple[Block, int, int, int]


class Step(NamedTuple):
    pipeline: Pipeline
    groups: tuple[int, ...]
    bindings: tuple[Binding, ...]
    #: For each texture, the binding whose bytes it shows, and its format.
    textures: Sequence[tuple[int, int]]


class Dispatch(Launcher):
    """`views` names the buffers that share their memory with others. `nothing` is bound in place of an empty tensor."""

    def __init__(
        self,
        batcher: Batcher,
        pipeline: Pipeline,
        launch: Launch,
        groups: tuple[int, ...],
        views: Collection[str],
        nothing: Binding,
    ) -> None:
        check_local_size(launch, pipeline.interface.local_size)
        self._batcher, self._pipeline, self._groups, self._nothing = batcher, pipeline, groups, nothing
        self.work = launch.work or math.inf
        self._textured, self._textures = textured_bindings(launch), list[tuple[int, int]]()
        self._arguments = [
            (name, is_pointer, name in views, at in self._textured)
            for at, (name, is_pointer) in enumerate(bound_arguments(launch))
        ]
        description = batcher.queue.description
        self._info, self._alignment = description.info, description.binding_alignment
        self.bindings: tuple[Binding, ...] = ()

    @property
    def step(self) -> Step:
        return Step(self._pipeline, self._groups, self.bindings, self._textures)

    def enqueue(self, events: Sequence[Any] | None) -> None:
        Chain(self._batcher, [self])()

    def bind(self, arrays: Mapping[str, Any]) -> None:
        self.bindings = tuple([self._binding(arrays[name], *kind) for name, *kind in self._arguments])
        if self._textured:
            sizes = ((at, arrays[self._arguments[at][0]].dtype.itemsize) for at in self._textured)
            self._textures = [(at, _TEXEL_FORMATS[size]) for at, size in sizes]

    def _binding(self, array: Any, is_pointer: bool, is_view: bool, is_texture: bool) -> Binding:
        if (allocation := array.base_data) is None:
            return self._nothing
        start, size = bound_range(array, is_pointer, self._alignment, self._info, is_texture)
        if is_view and (span := array._span):
            # Only its own bytes, so that launches on other parts of the buffer need not wait for this one.
            start = span.start // self._alignment * self._alignment
            size = round_up(span.stop, MAX_ALIGNMENT) - start
        return allocation.block, allocation.start + start, size, (array.offset - start) // array.dtype.itemsize


def needs_barrier(steps: Iterable[Step]) -> list[bool]:
    return shader_device.needs_barrier(map(_uses, steps))


def _uses(step: Step) -> list[shader_device.Use]:
    used = [*step.pipeline.interface.writes.items(), *((at, False) for at, _ in step.textures)]
    bound = ((step.bindings[at], writes) for at, writes in used)
    return [shader_device.Use(block, start, start + size, writes) for (block, start, size, _), writes in bound]


class Recording:
    """A command buffer of some runs of steps, with what it needs to stay valid. Make it under the queue's lock.

    Each run waits for the one before. `timestamps` is a pool of two queries, for the beginning and the end.
    """

    def __init__(self, queue: Queue, runs: Sequence[Sequence[Step]], timestamps: int = 0) -> None:
        self._queue, vk = queue, queue.vk
        self._sets: list[tuple[Pipeline, int]] = []
        self._views: list[int] = []
        self.commands = commands = queue.begin()
        release = functools.partial(_release, queue, commands, self._sets, self._views)
        weakref.finalize(self, queue.garbage.append, release).atexit = False
        if timestamps:
            vk.CmdResetQueryPool(commands, timestamps, 0, 2)
            vk.CmdWriteTimestamp(commands, _ALL_COMMANDS, timestamps, 0)
        for at, steps in enumerate(runs):
            for step, waits in zip(steps, [at > 0, *needs_barrier(steps)[1:]], strict=False):
                if waits:
                    queue.barrier(commands, COMPUTE, COMPUTE)
                self._dispatch(step)
        if timestamps:
            vk.CmdWriteTimestamp(commands, _ALL_COMMANDS, timestamps, 1)
        vk.EndCommandBuffer(commands)

    def _dispatch(self, step: Step) -> None:
        vk, commands, layout = self._queue.vk, self.commands, step.pipeline.layout
        ranges = [own for block, start, size, _ in step.bindings for own in (block.handle, start, size)]
        descriptors = layout.new_set(ranges, [self._view(step.bindings[at], texels) for at, texels in step.textures])
        self._sets.append((step.pipeline, descriptors))
        offsets = struct.pack(f"{layout.count}i", *[binding[-1] for binding in step.bindings])
        sets = ctypes.byref(ctypes.c_uint64(descriptors))
        vk.CmdBindPipeline(commands, _COMPUTE_BIND_POINT, step.pipeline.handle)
        vk.CmdBindDescriptorSets(commands, _COMPUTE_BIND_POINT, layout.handle, 0, 1, sets, 0, None)
        vk.CmdPushConstants(commands, layout.handle, COMPUTE_STAGE, 0, len(offsets), offsets)
        vk.CmdDispatch(commands, *step.groups)

    def _view(self, binding: Binding, texels: int) -> int:
        block, start, size, _ = binding
        request = structs.BufferViewCreateInfo(buffer=block.handle, format=texels, offset=start, range=size)
        self._views.append(self._queue.create(request))
        return self._views[-1]


def _release(queue: Queue, commands: int, sets: Iterable[tuple[Pipeline, int]], views: Iterable[int]) -> None:
    queue.spare_commands.append(commands)
    for view in views:
        queue.vk.DestroyBufferView(queue.handle, view, None)
    for pipeline, descriptors in sets:
        pipeline.layout.spare_sets.append(descriptors)


class _Segment:
    """Launches in a row, with a recording for each of the last sets of arguments that they were bound to."""

    def __init__(self, queue: Queue, launchers: Iterable[Dispatch]) -> None:
        self._queue, self._launchers = queue, list(launchers)
        self._recordings: dict[Any, Recording] = {}

    def commands(self) -> int:
        key, known = tuple([launcher.bindings for launcher in self._launchers]), self._recordings
        if (recording := known.get(key)) is None:
            if len(known) == _RECORDINGS_KEPT:
                del known[next(iter(known))]
            recording = known[key] = Recording(self._queue, [[launcher.step for launcher in self._launchers]])
        return recording.commands


class Chain:
    """Starts launches with one submission. New arguments cost a recording of only the launches that are not `fixed`."""

    def __init__(self, batcher: Batcher, launchers: Sequence[Dispatch], fixed: Collection[Launcher] = ()) -> None:
        self._batcher, queue = batcher, batcher.queue
        runs = [(stays, _Segment(queue, own)) for stays, own in itertools.groupby(launchers, set(fixed).__contains__)]
        self._segments = list(enumerate(segment for _, segment in runs))
        self._changing = [(at, segment) for at, (stays, segment) in enumerate(runs) if not stays]
        self._to_look_up = self._segments
        self._commands = [0] * len(runs)
        self._work = sum(launcher.work for launcher in launchers)

    def __call__(self) -> None:
        with self._batcher.queue.lock:
            for at, segment in self._to_look_up:
                self._commands[at] = segment.commands()
            self._to_look_up = self._changing
            self._batcher.start(self._commands, self._work)


def timed(queue: Queue, runs: Sequence[Sequence[Step]]) -> float:
    """The seconds that the device takes over the runs, by its own clock."""
    vk, description, ticks = queue.vk, queue.description, array("q", [0, 0])
    with queue.lock:
        pool = queue.create(structs.QueryPoolCreateInfo(queryType=_TIMESTAMP_QUERY, queryCount=2))
        recording = Recording(queue, runs, pool)
        queue.submit([recording.commands])
    queue.finish()
    vk.GetQueryPoolResults(queue.handle, pool, 0, 2, ctypes.sizeof(ticks), ticks, 8, _WAIT_FOR_64_BITS)
    queue.garbage.append(functools.partial(vk.DestroyQueryPool, queue.handle, pool, None))
    return float(max((ticks[1] - ticks[0]) % 2**description.timestamp_bits, 1) * description.tick_seconds)
