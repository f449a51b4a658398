"""Displays and contexts without a window: the one place that imports PyOpenGL."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernwright.backends.gles.functions import EGL_SIGNATURES, GL_SIGNATURES, Functions, GLError

OPENGL_ES_API, OPENGL_API = 0x30A0, 0x30A2
_NONE, _EXTENSIONS, _CONTEXT_CLIENT_VERSION = 0x3038, 0x3055, 0x3098
_SURFACE_TYPE, _PBUFFER_BIT, _HEIGHT, _WIDTH = 0x3033, 0x1, 0x3056, 0x3057
_RENDERABLE_TYPE, _OPENGL_BIT, _OPENGL_ES3_BIT = 0x3040, 0x8, 0x40
_PLATFORM_DEVICE, _PLATFORM_SURFACELESS = 0x313F, 0x31DD
_MOST_DEVICES = 64


class Context(NamedTuple):
    handle: int
    #: None where the driver needs no surface.
    surface: int | None


class Display:
    """It is never terminated: EGL gives the same display to the application, if that asks for the same device."""

    def __init__(self, egl: Functions, gl: Functions, handle: int) -> None:
        self.egl, self.gl, self.handle = egl, gl, handle
        self.surfaceless = "EGL_KHR_surfaceless_context" in _extensions(egl, handle)

    def new_context(self, shared: Context | None = None, api: int = OPENGL_ES_API) -> Context:
        egl, config = self.egl, self._config(_OPENGL_ES3_BIT if api == OPENGL_ES_API else _OPENGL_BIT)
        version = _attributes({_CONTEXT_CLIENT_VERSION: 3} if api == OPENGL_ES_API else {})
        threads_own = egl.QueryAPI()
        try:
            handle = egl.BindAPI(api) and egl.CreateContext(self.handle, config, shared and shared.handle, version)
            if not handle:
                raise self.failure("create a context")
        finally:
            egl.BindAPI(threads_own)
        size = _attributes({_WIDTH: 1, _HEIGHT: 1})
        return Context(handle, None if self.surfaceless else egl.CreatePbufferSurface(self.handle, config, size))

    def make_current(self, context: Context) -> bool:
        return bool(self.egl.MakeCurrent(self.handle, context.surface, context.surface, context.handle))

    def release(self) -> None:
        self.egl.MakeCurrent(self.handle, None, None, None)

    def failure(self, action: str) -> GLError:
        return GLError(f"EGL could not {action} (error {self.egl.GetError():#x})")

    def _config(self, renderable: int) -> ctypes.c_void_p:
        wanted = _attributes({_RENDERABLE_TYPE: renderable, _SURFACE_TYPE: 0 if self.surfaceless else _PBUFFER_BIT})
        config, count = ctypes.c_void_p(), ctypes.c_int()
        if not self.egl.ChooseConfig(self.handle, wanted, ctypes.byref(config), 1, ctypes.byref(count)) or not count:
            raise self.failure("find a config")
        return config


def open_displays() -> list[tuple[int, Display]]:
    """One for each device that starts, with a number that finds it again in another process."""
    if (libraries := _libraries()) is None:
        return []
    egl, gl = libraries
    opened = [
        (position, Display(egl, gl, handle))
        for position, handle in enumerate(_device_displays(egl))
        if handle and egl.Initialize(handle, None, None)
    ]
    if opened:
        return opened
    # The drivers of phones and boards do not list devices, and have only one.
    working = (handle for handle in _sole_displays(egl) if handle and egl.Initialize(handle, None, None))
    return [(0, Display(egl, gl, handle))] if (handle := next(working, None)) else []


@contextlib.contextmanager
def quiet_drivers() -> Iterator[None]:
    """Mesa warns on stderr of every card that it cannot open, unless told otherwise when it starts."""
    if "EGL_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["EGL_LOG_LEVEL"] = "fatal"
    try:
        yield
    finally:
        del os.environ["EGL_LOG_LEVEL"]


@functools.cache
def _libraries() -> tuple[Functions, Functions] | None:
    try:
        from OpenGL.platform.egl import EGLPlatform

        platform = EGLPlatform()
        library = platform.EGL
    except (ImportError, OSError, AttributeError):  # PyOpenGL raises any of these for a library that is missing.
        return None
    if not _exported(library, "eglGetProcAddress"):
        return None
    egl: Functions = Functions(
        "egl", EGL_SIGNATURES, lambda name: _exported(library, name) or egl.GetProcAddress(name.encode())
    )
    # Before EGL 1.5, eglGetProcAddress need know only extensions.
    gl = Functions(
        "gl", GL_SIGNATURES, lambda name: egl.GetProcAddress(name.encode()) or _exported(platform.GLES2, name)
    )
    return egl, gl


def _exported(library: Any, name: str) -> int | None:
    function = getattr(library, name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def _device_displays(egl: Functions) -> list[int | None]:
    extensions = _extensions(egl, None)
    if (
        "EGL_EXT_platform_device" not in extensions
        or not {"EGL_EXT_device_base", "EGL_EXT_device_enumeration"} & extensions
    ):
        return []
    devices, count = (ctypes.c_void_p * _MOST_DEVICES)(), ctypes.c_int()
    egl.QueryDevicesEXT(_MOST_DEVICES, devices, ctypes.byref(count))
    return [egl.GetPlatformDisplayEXT(_PLATFORM_DEVICE, device, None) for device in devices[: count.value]]


def _sole_displays(egl: Functions) -> Iterator[int | None]:
    if "EGL_MESA_platform_surfaceless" in _extensions(egl, None):
        yield egl.GetPlatformDisplayEXT(_PLATFORM_SURFACELESS, None, None)
    yield egl.GetDisplay(None)


def _extensions(egl: Functions, display: int | None) -> set[str]:
    return set((egl.QueryString(display, _EXTENSIONS) or b"").decode().split())


def _attributes(values: dict[int, int]) -> Any:
    flat = [*(number for pair in values.items() for number in pair), _NONE]
    return (ctypes.c_int * len(flat))(*flat)
