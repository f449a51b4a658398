"""Launches on an OpenGL ES device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kernwright.backends.device import Launcher
from kernwright.backends.gles.context import Queue, State
from kernwright.backends.gles.description import Description
from kernwright.backends.gles.functions import Recorder
from kernwright.backends.gles.memory import STORAGE_BUFFER
from kernwright.backends.gles.program import ShaderProgram
from kernwright.backends.gles.texture import Texture
from kernwright.backends.shader_device import bound_arguments, bound_range, check_local_size, textured_bindings
from kernwright.core.plan import Launch

_STORAGE_BARRIER_BIT = 0x2000
#: The key under which the queue remembers the program in use. The other keys are binding points.
_PROGRAM = -1


class Dispatch(Launcher):
    def __init__(
        self, queue: Queue, description: Description, program: ShaderProgram, launch: Launch, groups: Sequence[int]
    ) -> None:
        check_local_size(launch, program.local_size)
        self._queue, self._program, self._groups = queue, program, groups
        self._info, self._alignment = description.info, description.binding_alignment
        self._arguments = bound_arguments(launch)
        units = enumerate(textured_bindings(launch), len(self._arguments))
        #: By the binding point of the buffer that each shows.
        self._textures = {position: Texture(self._queue, unit) for unit, position in units}
        self._itemsizes: dict[int, int] = {}
        #: For each binding point: the buffer's name, and the start and size of the part that is bound.
        self._ranges: list[tuple[int, tuple[int, int, int]]] = []
        #: The values of the program's uniforms, by location.
        self._offsets: dict[int, int] = {}

    def enqueue(self, events: Sequence[Any] | None) -> None:
        self._queue.run(self.start)

    def bind(self, arrays: Mapping[str, Any]) -> None:
        ranges, offsets = [], {}
        for position, (name, is_pointer) in enumerate(self._arguments):
            array = arrays[name]
            if array.base_data is None:
                ranges.append((position, (0, 0, 0)))
                continue
            start, size = bound_range(array, is_pointer, self._alignment, self._info, position in self._textures)
            self._itemsizes[position] = array.dtype.itemsize
            ranges.append((position, (array.base_data.name, start, size)))
            if position in self._program.uniforms and not is_pointer:
                offsets[position] = (array.offset - start) // array.dtype.itemsize
        self._ranges, self._offsets = ranges, offsets

    def start(self) -> None:
        """Runs inside the queue."""
        self.dispatch(self._queue.gl, self._queue.bound, self._queue.settings)

    def dispatch(self, gl: Any, bound: State, settings: State) -> None:
        """Sets only the state that differs from what the two dicts say, and keeps them up to date."""
        program = self._program.name
        if bound.get(_PROGRAM) != program:
            gl.UseProgram(program)
            bound[_PROGRAM] = program
        for position, wanted in self._ranges:
            if bound.get(position) != wanted:
                gl.BindBufferRange(STORAGE_BUFFER, position, *wanted)
                bound[position] = wanted
        for position, texture in self._textures.items():
            texture.show(gl, settings, self._ranges[position][1], self._itemsizes[position])
        for location, offset in self._offsets.items():
            if settings.get((program, location)) != offset:
                gl.Uniform1i(location, offset)
                settings[program, location] = offset
        gl.DispatchCompute(*self._groups)
        gl.MemoryBarrier(_STORAGE_BARRIER_BIT)


class Replay:
    """Launches whose arguments never change, as a flat list of the driver's calls.

    The interpreter's comparisons and conversions would take longer than the driver does. The list counts on the
    programs and textures being as its last run left them. Where they are not, the launches start one by one.
    """

    def __init__(self, queue: Queue, launchers: Iterable[Dispatch]) -> None:
        self._queue, self._launchers = queue, list(launchers)
        self._calls: list[Callable[[], None]] = []
        self._bound: State = {}
        self._settings: State = {}

    def start(self) -> None:
        """Runs inside the queue."""
        queue = self._queue
        if not self._calls:
            self._record()
        if self._settings.items() <= queue.settings.items():
            queue.bound.clear()
            try:
                for call in self._calls:
                    call()
            except BaseException:  # Ctrl-C leaves the state unknown.
                queue.forget_state()
                raise
            queue.bound.update(self._bound)
        else:
            for launcher in self._launchers:
                launcher.start()

    def _record(self) -> None:
        """The first pass only finds the settings that a run leaves."""
        for _ in range(2):
            recorder, self._bound = Recorder(self._queue.gl), {}
            for launcher in self._launchers:
                launcher.dispatch(recorder, self._bound, self._settings)
        self._calls = recorder.calls
