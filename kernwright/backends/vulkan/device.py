"""A Vulkan device."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kernwright.backends.device import FORKED, Address, Launcher, after_fork
from kernwright.backends.shader_device import (
    PROGRAMS_KEPT,
    ShaderDevice,
    bound_arguments,
    group_counts,
    textured_bindings,
)
from kernwright.backends.vulkan.batching import Batcher
from kernwright.backends.vulkan.compiler import Compiler
from kernwright.backends.vulkan.description import Description
from kernwright.backends.vulkan.instance import Instance
from kernwright.backends.vulkan.layouts import Layout
from kernwright.backends.vulkan.memory import Allocation, Array, Memory
from kernwright.backends.vulkan.pipeline import Pipeline
from kernwright.backends.vulkan.queue import Queue
from kernwright.backends.vulkan.recording import Chain, Dispatch, timed
from kernwright.core.digest import digest
from kernwright.core.errors import DeviceError, UnsupportedError
from kernwright.core.plan import Launch, Plan
from kernwright.core.tensor import MAX_ALIGNMENT
from kernwright.store.binaries import Binaries

#: How many buffers and textures a pipeline takes, and what tells one pipeline from another: its code and those.
_Counts = tuple[int, int]
_Identity = tuple[str, _Counts]


class VulkanDevice(ShaderDevice):
    """Opens the device when first used, so that listing devices opens none."""

    array_type = Array

    def __init__(self, instance: Instance, description: Description, compiler: Compiler, address: Address) -> None:
        self.info, self.address = description.info, address
        self._instance, self._description, self._compiler = instance, description, compiler
        self._queue: Queue | None = None
        self._layouts: dict[_Counts, Layout] = {}
        self._pipelines: dict[_Identity, Pipeline] = {}
        self._opening, self._building = threading.Lock(), threading.Lock()
        after_fork(lambda: setattr(self, "inherited", True))

    @property
    def queue(self) -> Queue:
        if self.inherited:
            raise DeviceError(FORKED)
        return self._queue or self._open()

    def _open(self) -> Queue:
        with self._opening:
            if self._queue is None:
                queue = Queue(self._instance, self._description)
                self._memory = Memory(queue, self.spare_limit)
                self._placeholder = self._memory.allocate(MAX_ALIGNMENT)
                self._batcher = Batcher(queue)
                self._queue = queue
            return self._queue

    def finish(self) -> None:
        queue = self.queue
        with queue.lock:
            self._memory.take_back()
        queue.finish()

    def flush(self) -> None:
        self.queue.flush()

    def _buffer(self, size: int, reusable: bool) -> Allocation:
        self.queue.check()
        return self._memory.allocate(size)

    def binary_key(self, launch: Launch) -> str:
        """A pipeline serves every grid."""
        return digest([self.info.key, self.info.driver, launch.code], 32)

    def launchers(self, plan: Plan, binaries: Binaries | None) -> list[Launcher]:
        self.queue.check()
        groups = [self._groups(launch) for launch in plan.launches]
        with self._building:
            pipelines = self._built(plan.launches, binaries)
        views = {buffer.name for buffer in plan.with_role("view")}
        nothing = self._placeholder.block, self._placeholder.start, MAX_ALIGNMENT, 0
        return [
            Dispatch(self._batcher, pipelines[_identity(launch)], launch, counts, views, nothing)
            for launch, counts in zip(plan.launches, groups, strict=True)
        ]

    def chain(self, launchers: Sequence[Any], fixed: Collection[Launcher] = ()) -> Callable[[], None]:
        return Chain(self._batcher, launchers, fixed)

    def seconds(self, launchers: Sequence[Any], turns: Iterable[object]) -> float:
        """All turns go into one command buffer, as a network's layers do, so the host's time does not count."""
        if not self._description.timestamp_bits:
            return super().seconds(launchers, turns)
        return timed(self.queue, [[launcher.step for launcher in launchers] for _ in turns])

    def _groups(self, launch: Launch) -> tuple[int, ...]:
        counts, limits = group_counts(launch, self.info), self._description.max_groups
        if any(count > limit for count, limit in zip(counts, limits, strict=True)):
            raise UnsupportedError(f"{launch.name} needs {counts} groups, and {self.info.key} allows {limits}")
        if (buffers := len(bound_arguments(launch))) > self.info.max_buffers:
            raise UnsupportedError(
                f"{launch.name} needs {buffers} storage buffers, and {self.info.key} allows {self.info.max_buffers}"
            )
        return counts

    def _built(self, launches: Sequence[Launch], binaries: Binaries | None) -> dict[_Identity, Pipeline]:
        """Those that are missing are built side by side: neither glslang nor the driver holds the interpreter."""
        distinct = {_identity(launch): launch for launch in launches}
        keys = {own: self.binary_key(launch) for own, launch in distinct.items()}
        stored = {own: None if binaries is None else binaries.get(key) for own, key in keys.items()}
        for _, counts in distinct:
            self._layouts[counts] = self._layouts.get(counts) or Layout(self.queue, *counts)

        def pipeline(own: _Identity) -> Pipeline:
            known = self._pipelines.get(own)
            return known or Pipeline(self.queue, self._layouts[own[1]], distinct[own], stored[own], self._compiler)

        if len(distinct.keys() - self._pipelines.keys()) > 1:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                built = dict(zip(distinct, threads.map(pipeline, distinct), strict=True))
        else:
            built = {own: pipeline(own) for own in distinct}
        for own, made in built.items():
            if binaries is not None and stored[own] != made.binary:
                binaries[keys[own]] = made.binary
        self._pipelines = dict(list({**self._pipelines, **built}.items())[-PROGRAMS_KEPT:])
        return built


def _identity(launch: Launch) -> _Identity:
    return launch.code, (len(bound_arguments(launch)), len(textured_bindings(launch)))
