"""A call that has been checked, ready to be made any number of times."""

import weakref
from collections.abc import Sequence
from operator import call
from typing import Any

from kernwright.backends.device import DeviceArray
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.executor import Executor


class Packing:
    """What a plan makes once from some constants. The first run fills it."""

    def __init__(self, executor: Executor) -> None:
        self.buffers = {own.name: executor.device.allocate(own.spec) for own in executor.plan.with_role("prepared")}
        self.filled = False


class Binding:
    """An executor with its inputs, which the caller must keep alive. It serves one `out`, or else None."""

    __slots__ = ("_event", "_executor", "_inputs", "_mark", "_output", "_packing")

    def __init__(
        self, executor: Executor, inputs: Sequence[DeviceArray], output: TensorSpec, packing: Packing | None
    ) -> None:
        self._executor, self._output, self._packing = executor, output, packing
        self._inputs = [*map(weakref.ref, inputs)]
        self._mark = object()
        self._event: Any = None

    def enqueue(self, out: Any) -> Any:
        executor, packing = self._executor, self._packing
        result = executor.device.allocate_result(self._output) if out is None else out
        arrays: list[Any] = [*map(call, self._inputs), result]
        with executor.lock:
            if executor.bound_by is not self._mark or out is None:
                executor.bind(arrays, packing.buffers if packing else None)
                executor.bound_by = self._mark
            self._event = executor.enqueue(arrays, packing is not None and packing.filled, self._event)
            if packing:
                packing.filled = True
        return result
