"""CLBlast's SGEMM as it is shipped, untuned, on the same OpenCL queue."""

import ctypes
import ctypes.util
from collections.abc import Mapping
from typing import Any

from kernwright.backends.device import Device
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import F32, HostArray
from kernwright.core.errors import DeviceError
from kernwright.core.problem import Problem

_ROW_MAJOR, _NOT_TRANSPOSED = 101, 111


def contender(name: str, problem: Problem, inputs: Mapping[str, HostArray], device: Device) -> Contender | None:
    info = device.info
    if info.api != "opencl" or info.kind == "cpu" or problem.op.name != "gemm" or problem.output.dtype != F32:
        return None
    sgemm = ctypes.CDLL(ctypes.util.find_library("clblast")).CLBlastSgemm
    a, b, y = device.to_device(inputs["a"]), device.to_device(inputs["b"]), device.empty(problem.output.shape)
    queue = ctypes.c_void_p(device.queue.int_ptr)

    def matrix(array: Any) -> tuple[Any, ...]:
        return ctypes.c_void_p(array.data.int_ptr), ctypes.c_size_t(0), ctypes.c_size_t(array.shape[1])

    sizes = map(ctypes.c_size_t, (*y.shape, a.shape[1]))
    operands = (ctypes.c_float(1), *matrix(a), *matrix(b), ctypes.c_float(0), *matrix(y))
    arguments = (_ROW_MAJOR, _NOT_TRANSPOSED, _NOT_TRANSPOSED, *sizes, *operands, ctypes.byref(queue), None)

    def call() -> Any:
        if status := sgemm(*arguments):
            raise DeviceError(f"CLBlast failed with status {status}")
        return a, b, y  # Naming the arrays here keeps them alive as long as their handles are used.

    def result() -> HostArray:
        array: HostArray = call()[2].get()
        return array

    return Contender(call, device.finish, result)
