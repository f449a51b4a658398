"""The tuner's end of a worker process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

from kernwright.backends.device import Address, LinkLostError
from kernwright.backends.discovery import child_environment
from kernwright.core.errors import TuningError
from kernwright.core.records import Status

_START_SECONDS, _PING_SECONDS = 120, 20


class WorkerFailure(Exception):
    """What was asked of the worker failed, or ended it."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


class Process:
    """One life of a worker. One thread calls it at a time; any may kill it."""

    def __init__(self, address: Address) -> None:
        command = [sys.executable, "-P", "-m", "kernwright.tuner.measure.worker", address.to_json()]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        # In a session of its own it does not get the terminal's Ctrl-C, which would look like a crash.
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=child_environment(),
            start_new_session=True,
        )
        self._killed = False
        #: The test data that it holds.
        self.loaded: object = None

    @property
    def is_alive(self) -> bool:
        return not self._killed and self._child.poll() is None

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        """Calls a method of the worker's Harness, which gets this long to answer."""
        child, late = self._child, threading.Event()
        assert child.stdin and child.stdout

        def give_up() -> None:
            late.set()
            self.kill()

        deadline = threading.Timer(seconds, give_up)
        deadline.daemon = True
        deadline.start()
        try:
            pickle.dump((method, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            status, value = pickle.load(child.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            if late.is_set():
                raise WorkerFailure("timeout", f"it had not finished after {seconds:.3g} s") from None
            raise WorkerFailure("crashed", self._ending()) from None
        except BaseException:
            self.kill()  # Its answer would be taken for that of the next call.
            raise
        finally:
            deadline.cancel()
        if status in ("lost", "crashed"):
            self.kill()  # Its agent is gone, and the next worker starts another.
        if status == "lost":
            raise LinkLostError(value)
        if status != "ok":
            raise WorkerFailure(status, value)
        return value

    def kill(self) -> None:
        """Also ends the linker that a driver may have started."""
        self._killed = True
        if self._child.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL) if os.name == "posix" else self._child.kill()

    def bury(self) -> None:
        self.kill()
        self._child.wait()
        for file in filter(None, (self._child.stdin, self._child.stdout, self._log)):
            with contextlib.suppress(OSError):
                file.close()

    def _ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self.kill()
        code, last_words = self._child.wait(), []
        with contextlib.suppress(ValueError):  # Another thread has closed the log.
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 400))
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = signal.strsignal(-code) if code < 0 else f"status {code}"
        return ": ".join([f"the worker process ended ({cause})", *last_words])


class Worker:
    """Starts a process when one is first needed, and another after that has died."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._process: Process | None = None
        self._lock = threading.Lock()
        self._closed = False

    def process(self) -> Process:
        """One that is alive and has its device open. A failure here is no candidate's fault."""
        with self._lock:
            if self._closed:
                raise TuningError("tuning has ended")
            if self._process and self._process.is_alive:
                return self._process
            if self._process:
                self._process.bury()
            process = self._process = Process(self._address)
        try:
            process.call(_START_SECONDS, "ping")
        except WorkerFailure as failure:
            process.kill()
            if self._address.agent:
                raise LinkLostError(f"the agent could not open the device: {failure.reason}") from None
            raise TuningError(f"a worker process could not open the device: {failure.reason}") from None
        return process

    def confirm_link(self) -> None:
        """Raises LinkLostError unless an agent answers: the one that it has, or else a new one."""
        if (process := self._process) and process.is_alive:
            try:
                process.call(_PING_SECONDS, "ping")
            except (WorkerFailure, LinkLostError):
                process.kill()
        self.process()

    def holds(self, source: object) -> bool:
        process = self._process
        return process is not None and process.loaded is source and process.is_alive

    def kill(self, for_good: bool = False) -> None:
        """Returns at once."""
        with self._lock:
            self._closed |= for_good
            if self._process:
                self._process.kill()

    def wait(self) -> None:
        """Until the process that was killed for good has gone."""
        if self._process:
            self._process.bury()
