"""Calls whose result is a host array. They wait for it, so a device that shares the host's memory needs no copies."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernwright.backends.device import BUFFER_ALIGNMENT, Device, DeviceArray, as_numpy, dense_spec, host_array, is_array
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.constant import resident, stays_put
from kernwright.runtime.layouts import check_match
from kernwright.runtime.overlap import check_distinct_elements, check_host_overlap


def call_from_host(
    problem: Problem, device: Device, given: Mapping[str, Any], out: Any, enqueue: Callable[[list[Any]], object]
) -> Any:
    """`enqueue` starts the work on device arrays: the inputs, then the output."""
    spec = problem.output
    target = np.empty(spec.shape, spec.dtype) if out is None else _writable(out, spec)
    inputs = [_input(problem, device, name, tensor, target) for name, tensor in given.items()]
    borrowed = _borrow(problem, device, target, writable=True) if target.flags.c_contiguous else None
    result = device.allocate_result(dense_spec(spec.shape, spec.dtype)) if borrowed is None else borrowed
    try:
        enqueue([*inputs, result])
        if borrowed is not None:
            device.give_back(borrowed)
        elif spec.size and out is None:
            target = result.get()
        elif spec.size:
            target[...] = result.get()
    except BaseException:
        device.finish()  # A kernel may still be using host memory that is about to be freed.
        raise
    return target if out is None else out


def _input(problem: Problem, device: Device, name: str, tensor: Any, target: HostArray) -> Any:
    if stays_put(tensor):
        return resident(name, tensor, device)
    host = host_array(name, tensor)
    check_match(name, host, problem.inputs[name])
    # Two buffers over the same host memory are undefined, so an input that lies within the output's span is copied.
    if np.may_share_memory(host, target):
        check_host_overlap(problem, name, host, target)
        return device.to_device(host)
    host = np.asarray(host, order="C")
    borrowed = _borrow(problem, device, host, writable=False)
    return device.to_device(host) if borrowed is None else borrowed


def _borrow(problem: Problem, device: Device, host: HostArray, writable: bool) -> DeviceArray | None:
    # A user's kernel may cast its pointers to any vector type, as OpenCL allows for a buffer of its own.
    if not problem.op.takes_views and host.ctypes.data % BUFFER_ALIGNMENT:
        return None
    return device.borrow(host, writable)


def _writable(out: Any, spec: TensorSpec) -> HostArray:
    if not is_array(out) or isinstance(out, np.generic):
        raise invalid("out", out, "a writable array")
    if getattr(out, "requires_grad", False):
        raise invalid("out", "a tensor with a gradient", "its detach(), since autograd would not see the write")
    target = host_array("out", out) if not isinstance(out, np.ndarray) else np.asarray(out)
    if not target.flags.writeable:
        raise invalid("out", f"a read-only {type(out).__name__}", "a writable array")
    if target.size and not np.may_share_memory(target, as_numpy(out)):
        raise invalid("out", f"a {type(out).__name__}, which NumPy can only copy", "a writable array")
    check_match("out", target, spec)
    check_distinct_elements(target)
    return target
