"""A connection to a Dask scheduler: the one place that imports Dask. It is transport only."""

import concurrent.futures
import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kernwright.core.errors import DeviceError, KernwrightError, invalid

_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.25
_VERSION = "kernwright:__version__"


class WorkerLost(Exception):
    """The worker has left the cluster, or its answer is no longer wanted."""


class Scheduler:
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise KernwrightError("tuning on a cluster needs Dask: pip install 'kernwright[cluster]'") from None
        self.address, self._dask = address, distributed
        # What a client raises when the other end has gone. Once it has closed itself, that includes AttributeError.
        self._hang_ups: tuple[type[Exception], ...] = (
            *(OSError, RuntimeError, AttributeError, concurrent.futures.CancelledError),
            *(distributed.client.ClosedClientError, distributed.KilledWorker),
        )
        try:
            # Given no address, Dask would start a cluster of its own, and given no port it would guess one.
            if not distributed.comm.get_address_host_port(address.strip())[1]:
                raise ValueError
            self._client = distributed.Client(address.strip(), timeout=_CONNECT_SECONDS, set_as_default=False)
        except (ValueError, TypeError, OverflowError):
            raise invalid("the scheduler", address, "an address such as tcp://10.0.0.5:8786") from None
        except (OSError, RuntimeError):
            raise DeviceError(f"no Dask scheduler answered at {address} within {_CONNECT_SECONDS} s") from None

    @property
    def is_connected(self) -> bool:
        return bool(self._client.status == "running")

    def workers(self) -> dict[str, int]:
        """Each worker's address, and its number of threads. There are none once the scheduler has gone."""
        try:
            return dict(self._client.nthreads()) if self.is_connected else {}
        except self._hang_ups:
            return {}

    def host_of(self, worker: str) -> str:
        return str(self._dask.comm.get_address_host(worker))

    def mismatches(self, workers: Sequence[str]) -> dict[str, str]:
        """Those of the workers, and the scheduler, whose Kernwright is not this one, each with what it has instead."""
        # Only the standard library is sent, since theirs may be unable to read anything of ours.
        found: dict[str, Any] = {}
        with contextlib.suppress(*self._hang_ups):
            found = self._client.run(pkgutil.resolve_name, _VERSION, workers=list(workers), on_error="return")
            try:
                found["the scheduler"] = self._client.run_on_scheduler(pkgutil.resolve_name, _VERSION)
            except ImportError as error:
                found["the scheduler"] = error
        own = pkgutil.resolve_name(_VERSION)
        return {
            who: f"{who} has {f'Kernwright {has}' if isinstance(has, str) else 'no Kernwright'}; this is {own}"
            for who, has in found.items()
            if has != own and not isinstance(has, OSError)
        }

    def place(self, worker: str, value: Any) -> Any:
        """Sends a value to a worker once. What it returns stands for the value in `call`."""
        try:
            return self._client.scatter([value], workers=[worker], hash=False, direct=False, timeout=2)[0]
        except (KeyError, *self._hang_ups):  # type: ignore[misc]
            raise WorkerLost from None

    def call(self, worker: str, unwanted: Callable[[], bool], function: Callable[..., Any], *placed: Any) -> Any:
        """Waits for a function's result. A task pinned to a worker that has gone would wait for ever."""
        task = None
        try:
            task = self._client.submit(function, *placed, workers=[worker], allow_other_workers=False, pure=False)
            while not unwanted():
                with contextlib.suppress(TimeoutError):
                    return task.result(_POLL_SECONDS)
                if worker not in self.workers():
                    break
        except self._hang_ups as error:
            if not unwanted() and worker in self.workers():
                raise DeviceError(f"the worker {worker} failed: {type(error).__name__}: {error}") from None
        finally:
            if task is not None:
                task.release()
        raise WorkerLost

    def broadcast(self, workers: Sequence[str], seconds: float, function: Callable[..., Any], *arguments: Any) -> None:
        """Runs a function beside the workers' tasks, and waits no longer than `seconds` for it."""
        run = functools.partial(self._client.run, function, *arguments, workers=list(workers), on_error="ignore")

        def quietly() -> None:
            with contextlib.suppress(*self._hang_ups):
                run()

        if workers:
            sender = threading.Thread(target=quietly, daemon=True)
            sender.start()
            sender.join(seconds)

    def close(self) -> None:
        with contextlib.suppress(*self._hang_ups):
            self._client.close(timeout=1)
