"""One ordered stream of GL calls that any thread may add to.

A context is current on one thread, only that thread can give it up, and making it current costs more than a launch.
So the main thread keeps a context between calls and goes straight to the driver. Other threads, and a main thread
that has the application's own context current, hand their calls to a helper thread with a second context. The two
share their objects, and each call leaves a fence for the other context to wait on.
"""

import collections
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kernwright.backends.device import FORKED, after_fork
from kernwright.backends.gles.egl import Context, Display
from kernwright.backends.gles.functions import GLError, take_error
from kernwright.core.errors import DeviceError

T = TypeVar("T")
State = dict[object, object]

_SYNC_GPU_COMMANDS_COMPLETE, _TIMEOUT_EXPIRED = 0x9117, 0x911B
_WAIT_NANOSECONDS = 10**8

#: The main thread's contexts, of all devices. Any other that is current there is the application's.
_own_contexts: set[int] = set()


class Queue:
    def __init__(self, display: Display) -> None:
        self.display, self.gl = display, display.gl
        #: Deletions. Finalizers run on any thread and in the middle of any call, so they only add to this.
        self.garbage: collections.deque[Callable[[], None]] = collections.deque()
        #: What the launches have bound in the context, and set in programs and textures, so that none is repeated.
        self.bound: State = {}
        self.settings: State = {}
        self._direct = display.new_context()
        _own_contexts.add(self._direct.handle)
        self._current = display.egl.GetCurrentContext
        self._lock = threading.Lock()
        self._fence: int | None = None
        self._last_context: Context | None = None
        self._helper: _Helper | None = None
        self._forked = False
        after_fork(lambda: setattr(self, "_forked", True))

    def run(self, work: Callable[[], T], waits: bool = False) -> T:
        """Calls `work` with a context current, after all earlier work. `waits` says that it leaves nothing running."""
        if self._forked:
            raise DeviceError(FORKED)
        if self._current() == self._direct.handle or self._take_main_thread():
            return self._run_in(self._direct, work, waits)
        with self._lock:
            helper = self._helper = self._helper or _Helper(self.display, self.display.new_context(self._direct))
        return helper.call(lambda: self._run_in(helper.context, work, waits))

    def finish(self) -> None:
        self.run(self.gl.Finish, waits=True)

    def forget_state(self) -> None:
        self.bound.clear()
        self.settings.clear()

    def leave_thread(self) -> None:
        """GLX refuses a context to a thread that has one from EGL, so ours stays no longer than it is of use."""
        if self._current() == self._direct.handle:
            self.display.release()

    def _take_main_thread(self) -> bool:
        """The driver refuses if the application has a GLX context there."""
        current = self._current()
        free = threading.current_thread() is threading.main_thread() and (not current or current in _own_contexts)
        return free and self.display.make_current(self._direct)

    def _run_in(self, context: Context, work: Callable[[], T], waits: bool) -> T:
        gl = self.gl
        with self._lock:
            if context is not self._last_context:
                while self._fence and gl.ClientWaitSync(self._fence, 0, _WAIT_NANOSECONDS) == _TIMEOUT_EXPIRED:
                    pass
                # A context sees what another did to an object only once it has bound that again.
                self._last_context = context
                self.forget_state()
            while self.garbage:
                self.garbage.popleft()()
            try:
                result = work()
            finally:
                passed, self._fence = self._fence, None if waits else gl.FenceSync(_SYNC_GPU_COMMANDS_COMPLETE, 0)
                if not waits:
                    gl.Flush()
                if passed:
                    gl.DeleteSync(passed)
                if error := take_error(gl):
                    self.forget_state()
            if error:
                raise GLError(f"the driver reports {error}")
            return result


class _Helper:
    """A daemon thread. An executor's would stop taking work while the application's own threads still run."""

    def __init__(self, display: Display, context: Context) -> None:
        self.context, self._display = context, display
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="kernwright-gles", daemon=True).start()

    def call(self, work: Callable[[], T]) -> T:
        done: Future[T] = Future()
        self._jobs.put((work, done))
        return done.result()

    def _serve(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, work: Callable[[], Any], done: Future[Any]) -> None:
        display = self._display
        try:
            if not (display.egl.GetCurrentContext() or display.make_current(self.context)):
                raise display.failure("make a context current")
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)
