"""Buffer textures, through which shaders use the texture cache."""

import ctypes
import functools
import weakref
from typing import Any

from kernwright.backends.gles.context import Queue, State
from kernwright.backends.gles.functions import answer

_TEXTURE_BUFFER, _TEXTURE0, _TEXTURE_FETCH_BARRIER_BIT = 0x8C2A, 0x84C0, 0x8
#: RGBA16F and RGBA32F, by the size of an element.
_FORMATS = {2: 0x881A, 4: 0x8814}


class Texture:
    """The texture for one argument of a launch."""

    def __init__(self, queue: Queue, unit: int) -> None:
        self._queue, self._unit, self._name = queue, unit, 0

    def show(self, gl: Any, settings: State, wanted: tuple[int, int, int], itemsize: int) -> None:
        """Runs inside the queue. `wanted` is the name of a buffer, and the start and size of a range in it."""
        queue = self._queue
        if not self._name:
            self._name = answer(queue.gl.GenTextures, 1)
            weakref.finalize(self, queue.garbage.append, functools.partial(_delete, queue, self._name)).atexit = False
        gl.ActiveTexture(_TEXTURE0 + self._unit)
        gl.BindTexture(_TEXTURE_BUFFER, self._name)
        if settings.get((_TEXTURE_BUFFER, self._name)) != wanted:
            gl.TexBufferRangeEXT(_TEXTURE_BUFFER, _FORMATS[itemsize], *wanted)
            settings[_TEXTURE_BUFFER, self._name] = wanted
        gl.MemoryBarrier(_TEXTURE_FETCH_BARRIER_BIT)


def _delete(queue: Queue, name: int) -> None:
    queue.forget_state()  # The name may be given out again.
    queue.gl.DeleteTextures(1, ctypes.byref(ctypes.c_uint(name)))
