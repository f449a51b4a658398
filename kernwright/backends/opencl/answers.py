"""Puts a description's questions to an OpenCL driver in this process."""

import ctypes
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyopencl as cl

from kernwright.backends.opencl import programs
from kernwright.backends.opencl.description import describe
from kernwright.backends.questions import Answers, Question, Topic
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import BuildError

_LONGEST_UNKNOWN_ANSWER = 256


def described(device: cl.Device) -> DeviceInfo:
    context = functools.cache(lambda: cl.Context([device]))
    # If there is no context, that says nothing of the compiler, so the error must not pass for an answer.
    return describe(functools.partial(_ask, device), lambda source: _builds(context(), device, source), _cpu_flags())


def _cpu_flags() -> list[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        return []


def _ask(device: cl.Device, questions: Iterable[Question]) -> Answers:
    return Answers({question: _answer(device, question) for question in questions})


def _answer(device: cl.Device, question: Question) -> bytes:
    asked: Any = device.platform if question.topic == Topic.CL_PLATFORM else device
    try:
        value = asked.get_info(question.name)
    except cl.Error:
        return _past_pyopencl(device, question.name) if asked is device else b""
    if isinstance(value, str):
        return value.encode()
    return b"".join(int(own).to_bytes(8, "little") for own in (value if isinstance(value, list) else [value]))


def _past_pyopencl(device: cl.Device, name: int) -> bytes:
    """For the names that pyopencl does not know. Windows does not look the function up through a module."""
    content, size = ctypes.create_string_buffer(_LONGEST_UNKNOWN_ANSWER), ctypes.c_size_t()
    ask = getattr(ctypes.CDLL(cl._cl.__file__), "clGetDeviceInfo", None)
    if not ask or ask(
        ctypes.c_void_p(device.int_ptr), name, ctypes.c_size_t(len(content)), content, ctypes.byref(size)
    ):
        return b""
    return content.raw[: size.value]


def _builds(context: cl.Context, device: cl.Device, source: str) -> bool:
    """PoCL takes a second to load what it links with, and only its compiler has a say."""
    try:
        if device.type & cl.device_type.CPU:
            programs.compile_only(context, device, source)
        else:
            programs.from_source(context, device, source)
    except BuildError:
        return False
    return True
