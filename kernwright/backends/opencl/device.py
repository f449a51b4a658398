"""An OpenCL device with its queue, its memory and its programs."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from kernwright.backends.device import (
    BUFFER_ALIGNMENT,
    FORKED,
    POCL,
    Address,
    Device,
    DeviceArray,
    Launcher,
    after_fork,
    dense_spec,
)
from kernwright.backends.opencl import programs
from kernwright.backends.opencl.answers import described
from kernwright.backends.opencl.launcher import KernelLauncher, driver_enqueue
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import BuildError, DeviceError, invalid
from kernwright.core.plan import Launch, Plan
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.store.binaries import Binaries

Array = pyopencl.array.Array

_PROGRAMS_KEPT = 256
#: Ends the key of a note that the driver's own cache has the kernel. A build that takes longer shows that it had not.
_WARM, _CACHED_BUILD_SECONDS = "-warm", 0.12
_COMPLETE = cl.command_execution_status.COMPLETE

#: By the queue's handle, which several Python objects may wrap.
_on_queues: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()


def list_devices(notes: list[str]) -> list[Device]:
    """Every device that a driver lists. One that two copies of a driver list counts once."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found: list[Device] = []
    for at, platform in enumerate(platforms):
        earlier = [device.info for device in found]
        try:
            listed = [
                OpenCLDevice(device, Address("opencl", (at, n))) for n, device in enumerate(platform.get_devices())
            ]
        except cl.Error as error:
            notes.append(f"opencl: the platform {platform.name} did not list its devices: {error}")
            continue
        notes += [] if listed else [f"opencl: the platform {platform.name} has no device"]
        found += [device for device in listed if device.info not in earlier]
    return found


def device_of(argument: str, array: Any) -> Device:
    """The device that works on an array's own queue."""
    if array.queue is None:
        raise invalid(f"the queue of {argument}", None, "a command queue; attach one with with_queue()")
    return _on_queues.get(array.queue.int_ptr) or _on_queue(array.queue)


def _on_queue(queue: cl.CommandQueue) -> "OpenCLDevice":
    root = queue.device
    while root not in (siblings := root.platform.get_devices()):
        root = root.parent_device
    device = OpenCLDevice(
        queue.device, Address("opencl", (cl.get_platforms().index(root.platform), siblings.index(root)))
    )
    device.use(queue)
    # Only the queue keeps its device alive, so the garbage collector takes both once the user has dropped it.
    queue._kernwright_device = device  # type: ignore[attr-defined]
    return device


@functools.cache
def _watch_for_forks() -> None:
    """Listing its devices is enough to start a driver's threads. A child that waited for them would hang."""
    after_fork(lambda: setattr(OpenCLDevice, "inherited", True))


class OpenCLDevice(Device):
    """Makes its context when first used, so that listing devices opens none."""

    def __init__(self, device: cl.Device, address: Address) -> None:
        _watch_for_forks()
        self.info, self.address = described(device), address
        self._device = device
        self._queue: cl.CommandQueue | None = None
        self._pool: Any = None
        self._programs: dict[str, Any] = {}
        self._lock = threading.RLock()

    def use(self, queue: cl.CommandQueue) -> None:
        self._context = queue.context
        self.in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._queue = queue
        _on_queues[queue.int_ptr] = self

    @property
    def queue(self) -> cl.CommandQueue:
        if self.inherited:
            raise DeviceError(FORKED)
        if self._queue is None:
            with self._lock:
                if self._queue is None:
                    try:
                        context = cl.Context([self._device])  # Not every driver's queue keeps its context alive.
                        queue = cl.CommandQueue(context)
                        self._pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
                        self.use(queue)
                    except cl.Error as error:
                        raise DeviceError(f"{self.name} cannot be opened: {error}") from None
        assert self._queue is not None
        return self._queue

    def finish(self) -> None:
        try:
            self.queue.finish()
        except cl.Error as error:
            raise DeviceError(f"work on {self.name} failed: {error}") from None

    def flush(self) -> None:
        self.queue.flush()

    def flush_others(self, events: Sequence[Any]) -> None:
        for queue in {event.command_queue for event in events} - {None, self._queue}:
            queue.flush()

    def allocate(self, spec: TensorSpec) -> Any:
        return self._allocated(spec, lambda size: cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size))

    def allocate_result(self, spec: TensorSpec) -> Any:
        """From a pool, which is several times quicker for large arrays. That is known to be safe only on our queue."""
        if self.queue and self._pool is None:
            return self.allocate(spec)
        if self._pool.managed_bytes - self._pool.active_bytes > self.info.memory // 16:
            self._pool.free_held()
        return self._allocated(spec, self._pool)

    def upload(self, host: HostArray) -> Any:
        """Goes past the queue, and so waits for nothing in it."""
        flags, content = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, host.reshape(-1).view(np.uint8)
        return self._allocated(
            dense_spec(host.shape, host.dtype), lambda _: cl.Buffer(self._context, flags, hostbuf=content)
        )

    def _allocated(self, spec: TensorSpec, allocate: Callable[[int], Any]) -> Any:
        queue = self.queue
        self.check_size(spec)
        try:
            return self._array(queue, spec, allocate(spec.nbytes) if spec.size else None, 0)
        except cl.Error as error:
            raise DeviceError(f"{self.name} could not allocate {spec.nbytes:,} bytes: {error}") from None

    def _array(self, queue: cl.CommandQueue, spec: TensorSpec, memory: Any, offset: int) -> Any:
        strides = tuple(stride * spec.itemsize for stride in spec.strides)
        # The checked constructor costs 24 µs, more than the rest of a call.
        known: dict[str, Any] = {"_fast": True, "_size": spec.size, "_context": self._context, "_queue": queue}
        return Array(None, spec.shape, spec.dtype, data=memory, offset=offset, strides=strides, **known)

    def view(self, array: DeviceArray, spec: TensorSpec, offset: int) -> Any:
        view = self._array(self.queue, spec, array.base_data, array.offset + offset)
        view.events = array.events
        return view

    def copy(self, target: Any, source: Any) -> None:
        offsets = {"src_offset": source.offset, "dst_offset": target.offset}
        cl.enqueue_copy(self.queue, target.base_data, source.base_data, byte_count=source.nbytes, **offsets)

    def holds(self, array: Any) -> bool:
        return isinstance(array, Array) and array.context == self.queue.context

    def memory_of(self, array: DeviceArray) -> tuple[Any, int]:
        memory = array.base_data
        if isinstance(memory, cl.SVMPointer):
            return "shared virtual memory", memory.svm_ptr + array.offset
        parent = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        if parent is None:
            return memory.int_ptr, array.offset
        return parent.int_ptr, memory.get_info(cl.mem_info.OFFSET) + array.offset

    def contains(self, array: DeviceArray, span: range) -> bool:
        size = array.base_data.size  # None for shared virtual memory of unknown extent.
        return array.offset + span.start >= 0 and (size is None or array.offset + span.stop <= size)

    def is_over(self, event: Any) -> bool:
        return bool(event.command_execution_status == _COMPLETE)

    def droppable(self, events: Sequence[Any]) -> list[Any]:
        # The event of a transfer guards host memory, and waits when it is deleted.
        return [event for event in events if not isinstance(event, cl.NannyEvent) or self.is_over(event)]

    def borrow(self, host: HostArray, writable: bool) -> Any:
        # Kernels for a device that takes unaligned vectors assume nothing of an address. Others need 16 bytes.
        aligned = host.ctypes.data % (host.itemsize if self.info.kind == "cpu" else MAX_ALIGNMENT) == 0
        if not (self._shares_host_memory and aligned and 0 < host.nbytes <= self.info.max_buffer):
            return None
        queue, access = self.queue, cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        memory = cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=host.reshape(-1).view(np.uint8))
        return self._array(queue, dense_spec(host.shape, host.dtype), memory, 0)

    @functools.cached_property
    def _shares_host_memory(self) -> bool:
        return self.info.kind == "cpu" or bool(self._device.host_unified_memory)

    def give_back(self, borrowed: Any) -> None:
        shape, waits = (borrowed.nbytes,), borrowed.events
        mapped_and_event: Any = cl.enqueue_map_buffer(
            self.queue, borrowed.base_data, cl.map_flags.READ, 0, shape, np.dtype(np.uint8), wait_for=waits
        )
        mapped_and_event[0].base.release(self.queue).wait()

    def launchers(self, plan: Plan, binaries: Binaries | None) -> list[Launcher]:
        launchers: list[Launcher] = []
        for launch in plan.launches:
            key = self.binary_key(launch)
            with self._lock:
                binary = binaries.get(key) if binaries is not None else None
                program = self._programs.get(launch.code) or (binary and self._from_binary(binary))
                kept_by_driver = binary is None and binaries is not None and bool(binaries.get(key + _WARM))
                if not program:  # A binary that the driver refused is as good as missing.
                    began = time.thread_time()
                    program, binary = self._from_source(launch), None
                    kept_by_driver &= time.thread_time() - began < _CACHED_BUILD_SECONDS
                self._keep(launch.code, program)
                launchers.append(KernelLauncher(self.queue, program, launch))
                if binaries is not None and binary is None and not kept_by_driver:
                    binaries[key] = self._binary(program, launch, plan)
        return launchers

    def warm(self, plan: Plan, binaries: Binaries) -> None:
        """To give a binary PoCL compiles a kernel once more, for any local size. Its own cache on disk spares that."""
        if not self.info.driver.startswith(POCL) or os.environ.get("POCL_KERNEL_CACHE") == "0":
            return super().warm(plan, binaries)
        missing = [launch for launch in plan.launches if not self.is_warm(launch, binaries)]
        for launch in missing:
            with self._lock:
                self.launchers(Plan(plan.buffers, (launch,)), None)
                self._rehearse(self._programs[launch.code], launch, plan)
            binaries[self.binary_key(launch) + _WARM] = b"kept by the driver"
        return None

    def is_warm(self, launch: Launch, binaries: Binaries) -> bool:
        return super().is_warm(launch, binaries) or bool(binaries.get(self.binary_key(launch) + _WARM))

    def chain(self, launchers: Sequence[Any], fixed: Collection[Launcher] = ()) -> Callable[[], None]:
        """pyopencl asks for an event with every launch, which costs a GPU driver more than the launch itself."""
        if driver_enqueue() is None:
            return super().chain(launchers)
        calls = [(launcher.without_event(self.queue), launcher) for launcher in launchers]

        def start() -> None:
            for call, launcher in calls:
                if call():
                    launcher.enqueue(None)  # The driver refused it, and pyopencl will say why.

        return start

    def _keep(self, source: str, program: Any) -> None:
        self._programs[source] = program
        if len(self._programs) > _PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]

    def _from_binary(self, binary: bytes) -> Any:
        try:
            return programs.from_binary(self.queue.context, self._device, binary)
        except BuildError:
            return None

    def _from_source(self, launch: Launch) -> Any:
        try:
            return programs.from_source(self.queue.context, self._device, launch.source)
        except BuildError as error:
            raise BuildError(f"{launch.name} does not build on {self.name}:\n{error}") from None

    def _binary(self, program: Any, launch: Launch, plan: Plan) -> bytes:
        self._rehearse(program, launch, plan)
        return programs.binary_of(program, self._device)

    def _rehearse(self, program: Any, launch: Launch, plan: Plan) -> None:
        """Launches once on zeros. PoCL compiles again at a kernel's first launch, and only then has all of the binary.

        It uses a queue of its own, so that it waits for none of the caller's work.
        """
        # A user's kernel is never run on data that the user did not give: on zeros it might loop for ever.
        if self.info.kind != "cpu" or any(argument.kind == "pointer" for argument in launch.arguments):
            return
        queue, arrays = cl.CommandQueue(self._context, self._device), {}
        used = {argument.buffer for argument in launch.arguments}
        for buffer in (buffer for buffer in plan.buffers if buffer.name in used):
            reach, size = buffer.spec.reach, buffer.spec.itemsize
            zeros = np.zeros(max(len(reach), 1) * size + BUFFER_ALIGNMENT, np.uint8)
            zeros = zeros[-zeros.ctypes.data % BUFFER_ALIGNMENT :]
            memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=zeros)
            arrays[buffer.name] = self._array(queue, buffer.spec, memory, -reach.start * size)
        launcher = KernelLauncher(queue, program, launch)
        launcher.bind(arrays)
        launcher.enqueue(None).wait()


#: What a driver raises when it refuses a launch.
DRIVER_ERRORS = (cl.Error,)
