"""An open device with its one queue.

Work runs in the order in which it was submitted, because every command buffer starts with a barrier. So memory can
be handed out again as soon as it is freed. Only objects that are destroyed or rewritten must wait for the device.
"""

import atexit
import collections
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from kernwright.backends.device import FORKED
from kernwright.backends.vulkan import structs
from kernwright.backends.vulkan.description import Description
from kernwright.backends.vulkan.functions import DEVICE_LOST, SUCCESS, Functions, VulkanError, answer
from kernwright.backends.vulkan.instance import Instance
from kernwright.backends.vulkan.structs import array
from kernwright.core.errors import DeviceError

COMPUTE, TRANSFER, HOST = 0x800, 0x1000, 0x4000
_SHADER_READ, _SHADER_WRITE, _TRANSFER_READ, _TRANSFER_WRITE, _HOST_READ = 0x20, 0x40, 0x800, 0x1000, 0x2000
#: For some stages, the accesses with which they write, and all of their accesses.
_ACCESSES = {
    COMPUTE: (_SHADER_WRITE, _SHADER_READ | _SHADER_WRITE),
    TRANSFER: (_TRANSFER_WRITE, _TRANSFER_READ | _TRANSFER_WRITE),
    COMPUTE | TRANSFER: (
        _SHADER_WRITE | _TRANSFER_WRITE,
        _SHADER_READ | _SHADER_WRITE | _TRANSFER_READ | _TRANSFER_WRITE,
    ),
    HOST: (0, _HOST_READ),
}
_RESETTABLE_BUFFERS, _SIMULTANEOUS_USE = 0x2, 0x4
# A wait is cut into pieces, between which Ctrl-C is heard.
_WAIT_NANOSECONDS, _EXIT_NANOSECONDS = 10**8, 5 * 10**9
#: A sleeping thread wakes some 0.1 ms late, so a wait starts by polling. A driver for the CPU needs the core itself.
_POLL_SECONDS = {"gpu": 0.01, "cpu": 0.0}
_MOST_GARBAGE = 32


class Queue:
    """Hold `lock` to record or submit. A wait needs no lock, and so keeps no other thread from its work."""

    def __init__(self, instance: Instance, description: Description) -> None:
        self.description, self.lock = description, threading.RLock()
        self.handle = _open(instance, description)
        self.vk = vk = Functions(functools.partial(instance.vk.GetDeviceProcAddr, self.handle))
        #: What to do once the work submitted so far has ended. Finalizers run on any thread and in the middle of any
        #: call, so they only add to this.
        self.garbage: collections.deque[Callable[[], None]] = collections.deque()
        self._waiting_garbage: collections.deque[tuple[int, list[Callable[[], None]]]] = collections.deque()
        #: Command buffers that go first in the next submission, which starts a new list. They count as submitted.
        self.held: list[int] = []
        self._complaints = instance.complaints
        self._queue = answer("p", vk.GetDeviceQueue, self.handle, description.queue_family, 0)
        pool = structs.CommandPoolCreateInfo(flags=_RESETTABLE_BUFFERS, queueFamilyIndex=description.queue_family)
        self._allocation = structs.CommandBufferAllocateInfo(commandPool=self.create(pool), commandBufferCount=1)
        self._beginning = ctypes.byref(structs.CommandBufferBeginInfo(flags=_SIMULTANEOUS_USE))
        self.spare_commands: list[int] = []
        self._spare_fences: list[int] = []
        self._process = os.getpid()
        atexit.register(self._let_work_end)

    def create(self, request: Any) -> int:
        """Makes the object that a ...CreateInfo structure describes."""
        function = getattr(self.vk, "Create" + type(request).__name__.removesuffix("CreateInfo"))
        handle: int = answer("q", function, self.handle, ctypes.byref(request), None)
        return handle

    def check(self) -> None:
        """Raises if the device can take no more work, or if the validation layers have found a fault."""
        if self._process != os.getpid():
            raise DeviceError(FORKED)
        if self.vk.lost:
            raise VulkanError(
                f"{self.description.info.key} was lost, and its arrays with it: a kernel crashed or ran for too long, "
                "or the driver was reset; only a new process can use it again",
                DEVICE_LOST,
            )
        if self._complaints:
            heard, self._complaints[:] = self._complaints[:3], []
            raise VulkanError("\n".join(["the validation layers report:", *heard]))

    def begin(self) -> int:
        """A command buffer whose commands follow all earlier work. It may be submitted any number of times."""
        self.check()
        self.collect()
        vk, spare = self.vk, self.spare_commands
        request = ctypes.byref(self._allocation)
        commands: int = spare.pop() if spare else answer("p", vk.AllocateCommandBuffers, self.handle, request)
        vk.ResetCommandBuffer(commands, 0)  # An error or Ctrl-C may have left it half recorded.
        vk.BeginCommandBuffer(commands, self._beginning)
        self.barrier(commands, COMPUTE | TRANSFER, COMPUTE | TRANSFER)
        return commands

    def barrier(self, commands: int, earlier: int, later: int) -> None:
        self.vk.CmdPipelineBarrier(commands, earlier, later, 0, 1, _memory_barrier(earlier, later), 0, None, 0, None)

    def submit(self, commands: Sequence[int], fence: int = 0) -> None:
        """With no commands, the fence only marks the end of what came before. Call `check` first."""
        held, submit = self.held, self.vk.QueueSubmit
        batch = _submission(*held, *commands)
        # No call may stand between these lines: Ctrl-C could strike there, and the held work be lost or done twice.
        self.held = []
        try:
            submit(self._queue, batch is not None, batch, fence)
        except VulkanError:
            self.held = held
            raise

    def flush(self) -> None:
        with self.lock:
            if self.held:
                self.submit(())

    def submit_once(self, commands: int, fence: int = 0) -> None:
        self.vk.EndCommandBuffer(commands)
        self.submit([commands], fence)
        self.garbage.append(functools.partial(self.spare_commands.append, commands))

    def new_fence(self) -> int:
        return self._spare_fences.pop() if self._spare_fences else self.create(structs.FenceCreateInfo())

    def release_fence(self, fence: int) -> None:
        """Takes back a fence that has been passed."""
        self.vk.ResetFences(self.handle, 1, ctypes.byref(ctypes.c_uint64(fence)))
        self._spare_fences.append(fence)

    def has_passed(self, fence: int) -> bool:
        return bool(self.vk.GetFenceStatus(self.handle, fence) == SUCCESS)

    def _passes_within(self, fence: int, nanoseconds: int) -> bool:
        handle = ctypes.byref(ctypes.c_uint64(fence))
        return bool(self.vk.WaitForFences(self.handle, 1, handle, True, nanoseconds) == SUCCESS)

    def wait(self, fence: int) -> None:
        polled_until = time.perf_counter() + _POLL_SECONDS[self.description.info.kind]
        while not self._passes_within(fence, _WAIT_NANOSECONDS * (time.perf_counter() > polled_until)):
            self.check()
        self.check()

    def finish(self) -> None:
        with self.lock:
            fence, garbage = self._mark()
        self.wait(fence)
        with self.lock:
            self._dispose(fence, garbage)
            self.collect()

    def collect(self) -> None:
        """Disposes of the garbage that the device is done with, and waits for nothing."""
        if len(self.garbage) >= _MOST_GARBAGE:
            self.sweep()
        while self._waiting_garbage and self.has_passed(self._waiting_garbage[0][0]):
            self._dispose(*self._waiting_garbage.popleft())

    def sweep(self) -> None:
        """Lets `collect` dispose of today's garbage as soon as it can."""
        self._waiting_garbage.append(self._mark())

    def _mark(self) -> tuple[int, list[Callable[[], None]]]:
        self.check()
        fence, garbage = self.new_fence(), [self.garbage.popleft() for _ in range(len(self.garbage))]
        self.submit((), fence)
        return fence, garbage

    def _dispose(self, fence: int, garbage: list[Callable[[], None]]) -> None:
        self.release_fence(fence)
        for dispose in garbage:
            dispose()

    def _let_work_end(self) -> None:
        """A driver's threads may crash if the process unloads it under them."""
        with contextlib.suppress(DeviceError):
            if self._process == os.getpid() and self.lock.acquire(timeout=1):
                self._passes_within(self._mark()[0], _EXIT_NANOSECONDS)
                self.lock.release()


@functools.lru_cache(maxsize=256)
def _submission(*commands: int) -> Any:
    if not commands:
        return None
    return ctypes.byref(structs.SubmitInfo(commandBufferCount=len(commands), pCommandBuffers=array("p", commands)))


@functools.cache
def _memory_barrier(earlier: int, later: int) -> Any:
    return ctypes.byref(structs.MemoryBarrier(srcAccessMask=_ACCESSES[earlier][0], dstAccessMask=_ACCESSES[later][1]))


def _open(instance: Instance, description: Description) -> int:
    features, extensions = description.capabilities.request(), description.capabilities.extensions
    queue = structs.DeviceQueueCreateInfo(
        queueFamilyIndex=description.queue_family, queueCount=1, pQueuePriorities=array("f", [1.0])
    )
    request = structs.DeviceCreateInfo(
        pNext=features[0],
        queueCreateInfoCount=1,
        pQueueCreateInfos=queue,
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=array("s", [name.encode() for name in extensions]),
    )
    try:
        handle: int = answer("p", instance.vk.CreateDevice, description.physical, ctypes.byref(request), None)
    except VulkanError as error:
        raise DeviceError(f"{description.info.key} cannot be opened: {error}") from None
    return handle
