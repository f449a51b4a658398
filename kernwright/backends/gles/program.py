"""Compute programs, from source or from a binary."""

import ctypes
import functools
import struct
import weakref
from typing import Any

from kernwright.backends.gles.context import Queue
from kernwright.backends.gles.functions import answer, take_error
from kernwright.core.errors import BuildError
from kernwright.core.plan import Launch

_COMPUTE_SHADER, _COMPILE_STATUS, _LINK_STATUS = 0x91B9, 0x8B81, 0x8B82
_BINARY_RETRIEVABLE_HINT, _BINARY_LENGTH = 0x8257, 0x8741
_UNIFORM, _ACTIVE_RESOURCES, _LOCATION = 0x92E1, 0x92F5, 0x930E
_WORK_GROUP_SIZE = 0x8267
_LOG_BYTES = 8192

#: Before a stored binary: the version of this header, and the driver's number for the binary's format.
_HEADER, _HEADER_VERSION = struct.Struct("<II"), 1


class ShaderProgram:
    """Make it, and ask for its binary, inside the queue. A binary that the driver refuses is passed over."""

    def __init__(self, queue: Queue, launch: Launch, binary: bytes | None, device_name: str) -> None:
        self._gl = gl = queue.gl
        self.name: int = gl.CreateProgram()
        weakref.finalize(self, queue.garbage.append, functools.partial(_delete, queue, self.name)).atexit = False
        gl.ProgramParameteri(self.name, _BINARY_RETRIEVABLE_HINT, 1)
        self.from_binary = bool(binary and self._load(binary))
        if not self.from_binary and (log := self._build(launch.source)) is not None:
            raise BuildError(f"{launch.name} does not build on {device_name}:\n{log}")
        #: The compiler drops uniforms that have no effect, and setting one of those may be an error.
        self.uniforms = self._uniform_locations()
        sizes = (ctypes.c_int * 3)()
        gl.GetProgramiv(self.name, _WORK_GROUP_SIZE, sizes)
        self.local_size = tuple(sizes)

    def binary(self) -> bytes | None:
        if not (size := answer(self._gl.GetProgramiv, self.name, _BINARY_LENGTH)):
            return None
        content, length, kind = ctypes.create_string_buffer(size), ctypes.c_int(), ctypes.c_uint()
        self._gl.GetProgramBinary(self.name, size, ctypes.byref(length), ctypes.byref(kind), content)
        if take_error(self._gl):
            return None
        return _HEADER.pack(_HEADER_VERSION, kind.value) + content.raw[: length.value]

    def _load(self, binary: bytes) -> bool:
        if len(binary) <= _HEADER.size:
            return False
        (version, kind), content = _HEADER.unpack_from(binary), binary[_HEADER.size :]
        if version != _HEADER_VERSION:
            return False
        self._gl.ProgramBinary(self.name, kind, content, len(content))
        return not take_error(self._gl) and self._linked()

    def _build(self, source: str) -> str | None:
        """Returns the compiler's complaint, if it fails."""
        gl = self._gl
        shader = gl.CreateShader(_COMPUTE_SHADER)
        try:
            gl.ShaderSource(shader, 1, ctypes.byref(ctypes.c_char_p(source.encode())), None)
            gl.CompileShader(shader)
            if not answer(gl.GetShaderiv, shader, _COMPILE_STATUS):
                return _log(gl.GetShaderInfoLog, shader)
            gl.AttachShader(self.name, shader)
            gl.LinkProgram(self.name)
            return None if self._linked() else _log(gl.GetProgramInfoLog, self.name)
        finally:
            gl.DeleteShader(shader)

    def _linked(self) -> bool:
        return bool(answer(self._gl.GetProgramiv, self.name, _LINK_STATUS))

    def _uniform_locations(self) -> set[int]:
        gl, wanted = self._gl, ctypes.byref(ctypes.c_uint(_LOCATION))
        count = answer(gl.GetProgramInterfaceiv, self.name, _UNIFORM, _ACTIVE_RESOURCES)
        return {answer(gl.GetProgramResourceiv, self.name, _UNIFORM, at, 1, wanted, 1, None) for at in range(count)}


def _delete(queue: Queue, name: int) -> None:
    queue.forget_state()  # The name may be given out again.
    queue.gl.DeleteProgram(name)


def _log(function: Any, name: int) -> str:
    text = ctypes.create_string_buffer(_LOG_BYTES)
    function(name, _LOG_BYTES, None, text)
    return text.value.decode(errors="replace").strip()
