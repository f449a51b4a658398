"""The tuner's end of a worker process."""

import contextlib
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

from kernwright.core.records import Status
from kernwright.runtime.backend import Address
from kernwright.runtime.devices import child_environment

_START_SECONDS = 120


class WorkerFailure(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


class Worker:
    """Starts when first called, and again after it has died. One thread calls it at a time; any may kill it."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False
        #: What the process has loaded. It is forgotten with the process.
        self.loaded: object = None

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        """Calls a method of the worker's Station, which gets this long to answer."""
        process = self._process
        if process is None:
            process = self._start()
            self._exchange(process, _START_SECONDS, "ping", ())
        return self._exchange(process, seconds, method, arguments)

    def kill(self, for_good: bool = False) -> None:
        with self._lock:
            self._closed |= for_good
            process, self._process, self.loaded = self._process, None, None
        if process is not None:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [
            sys.executable,
            "-P",
            "-m",
            "kernwright.tuner.worker",
            self._address.api,
            *map(str, self._address.position),
        ]
        with self._lock:
            if self._closed:
                raise WorkerFailure("crashed", "tuning has ended")
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
            # In a session of its own it does not get the terminal's Ctrl-C, which would look like a crash.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=child_environment(),
                start_new_session=True,
            )
            return self._process

    def _exchange(
        self, process: subprocess.Popen[bytes], seconds: float, method: str, arguments: tuple[Any, ...]
    ) -> Any:
        assert process.stdin and process.stdout
        late = threading.Event()

        def give_up() -> None:
            late.set()
            process.kill()

        deadline = threading.Timer(seconds, give_up)
        deadline.daemon = True
        deadline.start()
        try:
            pickle.dump((method, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            status, value = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            ending = self._ending(process.wait())
            self.kill()
            if late.is_set():
                raise WorkerFailure("timeout", f"it had not finished after {seconds:.0f} s") from None
            raise WorkerFailure("crashed", ending) from None
        finally:
            deadline.cancel()
        if status != "ok":
            raise WorkerFailure(status, value)
        return value

    def _ending(self, code: int) -> str:
        assert self._log is not None
        self._log.seek(max(0, self._log.seek(0, 2) - 400))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = signal.strsignal(-code) if code < 0 else f"status {code}"
        return ": ".join([f"the worker process ended ({cause})", *last_words])
