"""Builds OpenCL programs. pyopencl's Program would add a cache, whose stale locks stall a build for a minute."""

from typing import Any

import pyopencl as cl

from kernwright.backends.opencl.ptx import for_sm_90a
from kernwright.core.errors import BuildError
from kernwright.core.plan import SM_90A

# Without -w, PoCL and NVIDIA print a count of warnings straight to stderr.
_OPTIONS = b"-w"


def from_source(context: cl.Context, device: cl.Device, source: str) -> Any:
    """Raises BuildError with the compiler's log."""
    program = _built(cl._cl._Program(context, source), device)
    return from_binary(context, device, for_sm_90a(binary_of(program, device))) if SM_90A in source else program


def compile_only(context: cl.Context, device: cl.Device, source: str) -> None:
    try:
        cl._cl._Program(context, source).compile(_OPTIONS, [device], [])
    except cl.Error as error:
        raise BuildError(str(error)) from None


def from_binary(context: cl.Context, device: cl.Device, binary: bytes) -> Any:
    try:
        return _built(cl._cl._Program(context, [device], [binary]), device)
    except cl.Error as error:
        raise BuildError(str(error)) from None


def binary_of(program: Any, device: cl.Device) -> bytes:
    return bytes(program.get_info(cl.program_info.BINARIES)[program.get_info(cl.program_info.DEVICES).index(device)])


def _built(program: Any, device: cl.Device) -> Any:
    try:
        program._build(_OPTIONS, [device])
    except cl.Error as error:
        raise BuildError(str(program.get_build_info(device, cl.program_build_info.LOG)).strip() or str(error)) from None
    return program
