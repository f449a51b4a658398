"""Refuses an output that a kernel would overwrite before it had read what was there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernwright.backends.device import Device, DeviceArray
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.problem import Problem

# The exact test can take exponential time. Past this effort, views count as overlapping.
_MOST_WORK = 100_000
_ANCHOR = np.zeros(2, np.uint8)


def check_device_overlap(problem: Problem, device: Device, arrays: Sequence[DeviceArray]) -> None:
    """`arrays` are the inputs, then the output."""
    out = arrays[-1]
    if out.base_data is None:
        return
    allocation, out_start = device.memory_of(out)
    for name, array in zip(problem.inputs, arrays, strict=False):
        if array.base_data is not None:
            other, start = device.memory_of(array)
            if other == allocation:
                check_host_overlap(problem, name, _footprint(array, start), _footprint(out, out_start))


def check_host_overlap(problem: Problem, name: str, tensor: HostArray, out: HostArray) -> None:
    try:
        overlaps = np.shares_memory(tensor, out, max_work=_MOST_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        overlaps = True
    if not overlaps or (name in problem.op.in_place and _layout(tensor) == _layout(out)):
        return
    allowed = f"{name} itself, element for element, or " if name in problem.op.in_place else ""
    raise InvalidArgumentError(f"out overlaps {name} in memory; expected {allowed}an array of its own")


def check_distinct_elements(out: Any) -> None:
    """Refuses a broadcast view, whose elements share memory with one another."""
    reach = out.dtype.itemsize
    for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(out.strides, out.shape, strict=True)):
        if extent > 1 and stride < reach and 0 not in out.shape:
            raise invalid("the strides of out", out.strides, "strides under which no two elements overlap")
        reach += stride * (extent - 1)


def _layout(array: HostArray) -> tuple[Any, ...]:
    steps = [(extent, stride) for extent, stride in zip(array.shape, array.strides, strict=True) if extent > 1]
    return array.ctypes.data, array.itemsize, array.shape, steps


def _footprint(array: DeviceArray, start: int) -> HostArray:
    """A host array laid out as a device array is, for NumPy to compare addresses. It must never be read."""
    first = as_strided(_ANCHOR, (2, array.dtype.itemsize), (start, 1))[1].view(f"u{array.dtype.itemsize}")
    return as_strided(first, array.shape, array.strides)
