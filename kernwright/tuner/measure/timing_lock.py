"""Keeps other work off the machine while a kernel is timed."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class TimingLock:
    """Many may pass together, or one alone. One who waits to be alone goes before those who come later."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._together = 0
        self._waiting = 0
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._passing(lambda: not self._waiting, None):
            yield

    @contextlib.contextmanager
    def briefly(self, patience: float) -> Iterator[None]:
        """Passes together without queueing, and regardless after `patience` seconds: those ahead may be hanging."""
        with self._passing(lambda: not self._turn.locked(), patience):
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._waiting += 1
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._together)
            with self._turn:
                yield
        finally:
            with self._changed:
                self._waiting -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def _passing(self, is_open: Callable[[], bool], patience: float | None) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(is_open, patience)
            self._together += 1
        try:
            yield
        finally:
            with self._changed:
                self._together -= 1
                self._changed.notify_all()
