"""The entry points that the back end calls, as bare function pointers.

PyOpenGL's wrappers convert each argument and ask for errors after each call, which costs more than a small kernel
takes. They also follow PYOPENGL_PLATFORM, which is the application's to set.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

from kernwright.core.errors import DeviceError

_TYPES = {
    "-": None,
    "i": ctypes.c_int,
    "u": ctypes.c_uint,
    "z": ctypes.c_ssize_t,
    "q": ctypes.c_uint64,
    "b": ctypes.c_ubyte,
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
}

#: The result, then the parameters, in the letters above.
EGL_SIGNATURES = {
    "BindAPI": "u u",
    "ChooseConfig": "u pppip",
    "CreateContext": "p pppp",
    "CreatePbufferSurface": "p ppp",
    "DestroyContext": "u pp",
    "GetCurrentContext": "p ",
    "GetDisplay": "p p",
    "GetError": "i ",
    "GetPlatformDisplayEXT": "p upp",
    "GetProcAddress": "p s",
    "Initialize": "u ppp",
    "MakeCurrent": "u pppp",
    "QueryAPI": "u ",
    "QueryDevicesEXT": "u ipp",
    "QueryString": "s pi",
}
GL_SIGNATURES = {
    "ActiveTexture": "- u",
    "AttachShader": "- uu",
    "BindBuffer": "- uu",
    "BindBufferRange": "- uuuzz",
    "BindTexture": "- uu",
    "BufferData": "- uzpu",
    "BufferStorageEXT": "- uzpu",
    "ClientWaitSync": "u puq",
    "CompileShader": "- u",
    "CopyBufferSubData": "- uuzzz",
    "CreateProgram": "u ",
    "CreateShader": "u u",
    "DeleteBuffers": "- ip",
    "DeleteProgram": "- u",
    "DeleteShader": "- u",
    "DeleteSync": "- p",
    "DeleteTextures": "- ip",
    "DispatchCompute": "- uuu",
    "FenceSync": "p uu",
    "Finish": "- ",
    "Flush": "- ",
    "GenBuffers": "- ip",
    "GenTextures": "- ip",
    "GetError": "u ",
    "GetInteger64v": "- up",
    "GetIntegeri_v": "- uup",
    "GetIntegerv": "- up",
    "GetProgramBinary": "- uippp",
    "GetProgramInfoLog": "- uipp",
    "GetProgramInterfaceiv": "- uuup",
    "GetProgramResourceiv": "- uuuipipp",
    "GetProgramiv": "- uup",
    "GetShaderInfoLog": "- uipp",
    "GetShaderiv": "- uup",
    "GetShaderPrecisionFormat": "- uupp",
    "GetString": "s u",
    "LinkProgram": "- u",
    "MapBufferRange": "p uzzu",
    "MemoryBarrier": "- u",
    "ProgramBinary": "- uupi",
    "ProgramParameteri": "- uui",
    "ShaderSource": "- uipp",
    "TexBufferRangeEXT": "- uuuzz",
    "Uniform1i": "- ii",
    "UnmapBuffer": "b u",
    "UseProgram": "- u",
}

_ERRORS = {
    0x0500: "GL_INVALID_ENUM",
    0x0501: "GL_INVALID_VALUE",
    0x0502: "GL_INVALID_OPERATION",
    0x0505: "GL_OUT_OF_MEMORY",
    0x0507: "GL_CONTEXT_LOST",
}


class GLError(DeviceError):
    """A call that the EGL or OpenGL ES driver refused."""


class Functions:
    """Each function is an attribute, without its prefix, and is looked up when first used."""

    def __init__(self, prefix: str, signatures: Mapping[str, str], find: Callable[[str], int | None]) -> None:
        self._prefix, self._signatures, self._find = prefix, signatures, find

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._signatures:
            raise AttributeError(name)
        if not (address := self._find(self._prefix + name)):
            raise GLError(f"the driver has no {self._prefix}{name}")
        letters = self._signatures[name].replace(" ", "")
        function = ctypes.CFUNCTYPE(*(_TYPES[letter] for letter in letters))(address)  # type: ignore[arg-type]
        setattr(self, name, function)
        return function


class Recorder:
    """Stands in for functions that return nothing, and keeps each call with its arguments already converted."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self.calls: list[Callable[[], None]] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(self._functions, name)
        # This pointer neither checks its arguments nor lets go of the interpreter's lock.
        bare = ctypes.cast(function, ctypes.PYFUNCTYPE(None))

        def record(*values: Any) -> None:
            converted = (kind.from_param(value) for kind, value in zip(function.argtypes, values, strict=True))
            self.calls.append(functools.partial(bare, *converted))

        return record


def answer(function: Any, *arguments: Any) -> int:
    """Calls a function that writes one 32-bit number through its last parameter."""
    value = ctypes.c_int()
    function(*arguments, ctypes.byref(value))
    return value.value


def take_error(gl: Functions) -> str | None:
    """The first error since the last call. A driver may hold one of each kind, and the others are dropped."""
    if not (code := gl.GetError()):
        return None
    for _ in _ERRORS:
        gl.GetError()
    return _ERRORS.get(code, f"GL error {code:#x}")
