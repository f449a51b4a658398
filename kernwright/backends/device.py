"""What the executor and the tuner need from a back end."""

import functools
import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import DType, HostArray
from kernwright.core.errors import DeviceError, UnsupportedError, invalid
from kernwright.core.plan import Launch, Plan
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.store.binaries import Binaries, binary_key

#: OpenCL aligns a buffer for its widest type, sixteen 8-byte lanes.
BUFFER_ALIGNMENT = 128
#: How the name of PoCL's driver begins.
POCL = "Portable Computing Language"
FORKED = (
    "this process was forked after its parent had found a device, and a driver does not survive that; "
    'start processes with multiprocessing.get_context("spawn"), or fork before the first use of Kernwright'
)


class AgentCrashError(DeviceError):
    """A kernel or a driver has crashed the agent. Its link still worked, and another agent can be started."""


class LinkLostError(DeviceError):
    """The link to an agent cannot be made, has broken, or carries nonsense. No kernel is known to be at fault."""

    def ending_tuning(self) -> "LinkLostError":
        advice = "\nThe finished trials are kept, and the same command goes on from them."
        return LinkLostError(str(self).removesuffix(advice) + advice)


class DeviceArray(Protocol):
    """The attributes of `pyopencl.array.Array` that Kernwright uses. Every back end's arrays have them."""

    shape: tuple[int, ...]
    dtype: DType
    #: In bytes, as is the offset.
    strides: tuple[int, ...]
    offset: int
    base_data: Any
    #: Equal for arrays whose work is ordered.
    queue: Any
    #: Work that must end before the array is used.
    events: list[Any]

    def get(self) -> HostArray: ...

    def set(self, array: HostArray, /) -> None: ...


class Address(NamedTuple):
    """Finds a device again in another process on the same host."""

    api: str
    position: tuple[int, ...]
    #: The command that starts the agent through which it is reached, if any. For that reason no address is stored.
    agent: tuple[str, ...] = ()
    #: With an agent, the device's key and driver: the same command may later lead to another phone.
    identity: str = ""

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> "Address":
        api, position, agent, identity = json.loads(text)
        return cls(api, tuple(position), tuple(agent), identity)


class Launcher(ABC):
    """One launch, ready to go. It holds its arguments, so only one thread at a time may use it."""

    @abstractmethod
    def bind(self, arrays: Mapping[str, DeviceArray]) -> None:
        """Takes the launch's arguments from arrays by buffer name. It must not keep the arrays alive."""

    #: Starts the kernel after some events, or None, and returns its own event, or None if the back end has none.
    enqueue: Callable[[Sequence[Any] | None], Any]


class Device(ABC):
    """A device, with one queue of work on it."""

    info: DeviceInfo
    address: Address
    #: What this device's arrays have as their `queue`.
    queue: Any
    #: Work runs in the order in which it was enqueued.
    in_order: bool = True
    #: Launches give events, and arrays may wait for some. A device without them runs in order.
    has_events = True
    #: Its chains and timings end a submission after each launch that asks for a flush.
    chains_flush = False
    #: The event of the last kernel on an in-order queue, which later work follows without being told to.
    last_event: Any = None
    #: This process is a fork, and the driver's threads stayed behind in the parent.
    inherited = False
    #: Those of the device's machine, if it is reached through an agent.
    remote_cores: int | None = None

    @property
    def name(self) -> str:
        return self.info.name

    def to_device(self, array: Any) -> Any:
        """Copies anything that `numpy.asarray` takes into a new, contiguous device array."""
        host = host_array("the array", array)
        self.check_size(host)
        return self.upload(np.asarray(host, order="C"))

    def empty(self, shape: Sequence[int], dtype: Any = "f32") -> Any:
        """A new, contiguous device array that holds no values yet."""
        return self.allocate(TensorSpec(shape, dtype))

    @abstractmethod
    def finish(self) -> None:
        """Waits until all enqueued work is done."""

    def flush_others(self, events: Sequence[Any]) -> None:  # noqa: B027 (only OpenCL has several queues)
        """Submits the work of other queues that this one is about to wait for. A driver may hold it back for ever."""

    def flush(self) -> None:  # noqa: B027
        """Hands the enqueued work to the device, on a back end that would otherwise hold it back."""

    def __repr__(self) -> str:
        return f"<kernwright device {self.info.key}>"

    def check_size(self, tensor: TensorSpec | HostArray) -> None:
        if 0 < self.info.max_buffer < tensor.nbytes:
            raise UnsupportedError(
                f"a tensor of shape {tensor.shape} is too large for {self.name}: it takes {tensor.nbytes:,} bytes of "
                f"memory, and the limit for one buffer is {self.info.max_buffer:,}"
            )

    @abstractmethod
    def allocate(self, spec: TensorSpec) -> DeviceArray: ...

    def allocate_result(self, spec: TensorSpec) -> DeviceArray:
        """An array for a call's output."""
        return self.allocate(spec)

    @abstractmethod
    def upload(self, host: HostArray) -> DeviceArray:
        """A copy of a contiguous host array."""

    @abstractmethod
    def view(self, array: DeviceArray, spec: TensorSpec, offset: int) -> DeviceArray:
        """Another array over the same memory, `offset` bytes on from `array`."""

    @abstractmethod
    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        """Enqueues a copy between contiguous arrays of one size."""

    @abstractmethod
    def launchers(self, plan: Plan, binaries: Binaries | None) -> list[Launcher]:
        """Builds a plan's kernels, or loads them from `binaries`, where it leaves those that were missing."""

    def warm(self, plan: Plan, binaries: Binaries) -> None:
        """Compiles a plan's kernels in the cheapest way that lets any later `launchers` with `binaries` be quick."""
        self.launchers(plan, binaries)

    def is_warm(self, launch: Launch, binaries: Binaries) -> bool:
        return binaries.get(self.binary_key(launch)) is not None

    def chain(self, launchers: Sequence[Launcher], fixed: Collection[Launcher] = ()) -> Callable[[], None]:
        """Gives a function that starts bound kernels in turn, on a queue that runs in order, without events.

        Those in `fixed` will not be bound again.
        """

        def start() -> None:
            for launcher in launchers:
                launcher.enqueue(None)

        return start

    def seconds(self, launchers: Sequence[Launcher], turns: Iterable[object]) -> float:
        """How long it takes to run a chain once for each turn. Taking a turn may bind the launchers anew."""
        start, began = self.chain(launchers), time.perf_counter()
        for _ in turns:
            start()
        self.finish()
        return time.perf_counter() - began

    def stopwatch(self, work: Callable[[], object], calls: int = 1) -> float:
        """The seconds for each of some calls of `work`, with what they enqueue. A link to an agent takes none."""
        self.finish()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        self.finish()
        return (time.perf_counter() - began) / calls

    def times(self, runs: Sequence[tuple[Sequence[Launcher], int]]) -> list[float]:
        """Runs bound chains one after another, each so many times, and gives how long each took in all."""
        self.finish()
        return [self.seconds(launchers, range(count)) for launchers, count in runs]

    @abstractmethod
    def holds(self, array: Any) -> bool:
        """Whether this device's kernels can use the array's memory."""

    @abstractmethod
    def memory_of(self, array: DeviceArray) -> tuple[Any, int]:
        """Something equal for arrays that share an allocation, and the byte in it at which this one starts."""

    def contains(self, array: DeviceArray, span: range) -> bool:
        """Whether some bytes, counted from an array's offset, are in its memory. Arrays that we make always fit."""
        return True

    def is_over(self, event: Any) -> bool:
        return True

    def droppable(self, events: Sequence[Any]) -> list[Any]:
        """Those events that can be let go of without a wait."""
        return list(events)

    def borrow(self, host: HostArray, writable: bool) -> DeviceArray | None:
        """A device array over a contiguous host array's own memory, where the device can use that."""
        return None

    def give_back(self, borrowed: DeviceArray) -> None:
        """Waits until the host array behind a borrowed one holds what kernels wrote."""
        self.finish()

    def binary_key(self, launch: Launch) -> str:
        return binary_key(self.info, launch)


def after_fork(action: Callable[[], None]) -> None:
    """Has each forked child call `action`. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def is_array(value: Any) -> bool:
    """Whether it hands out its memory by NumPy's protocol or by DLPack."""
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def as_numpy(value: Any) -> HostArray:
    """Over the same memory, where that can be."""
    if getattr(value, "requires_grad", False):  # PyTorch hands out a parameter only without its gradient.
        value = value.detach()
    has_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if has_only_dlpack else np.asarray(value)


def host_array(argument: str, value: Any) -> HostArray:
    if hasattr(value, "base_data"):  # NumPy would take it for a sequence, and fetch it one element at a time.
        raise invalid(argument, "a device array", "an array on the host; get() reads one back")
    try:
        array = value if type(value) is np.ndarray else as_numpy(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        shown = f"a {type(value).__name__}" if is_array(value) else value
        raise invalid(argument, shown, f"something that numpy.asarray or numpy.from_dlpack takes ({error})") from None
    if array.dtype.hasobject or array.dtype.kind in "SU":
        raise invalid(argument, value, "an array of numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@functools.lru_cache(maxsize=1024)
def dense_spec(shape: tuple[int, ...], dtype: DType) -> TensorSpec:
    """Cached, since a call on host arrays needs one for each, and making it costs more than an enqueue."""
    return TensorSpec(shape, dtype)


def spec_of(argument: str, array: DeviceArray) -> TensorSpec:
    size = array.dtype.itemsize
    if array.offset % size or any(stride % size for stride in array.strides):
        raise invalid(
            f"the offset and strides of {argument}", (array.offset, array.strides), f"multiples of {size} bytes"
        )
    strides = [stride // size for stride in array.strides]
    return TensorSpec(array.shape, array.dtype, strides, int(array.offset) % MAX_ALIGNMENT)
