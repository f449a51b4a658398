"""A device on the other side of an agent."""

import functools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from kernwright.backends.agent.building import Builder
from kernwright.backends.agent.connection import Connection, Handle
from kernwright.backends.agent.launches import Chain, record
from kernwright.backends.agent.memory import AgentBuffer, Array, Memory
from kernwright.backends.agent.target import Target
from kernwright.backends.agent.wire import Command
from kernwright.backends.device import POCL, Address, DeviceArray, Launcher
from kernwright.backends.shader_device import ShaderDevice
from kernwright.core.digest import digest
from kernwright.core.plan import Launch, Plan
from kernwright.store.binaries import Binaries

#: As `number_kind` in native/agent/compare.h has them, by NumPy's letter. All other types count as unsigned.
_NUMBER_KINDS = {"i": 1, "f": 2}
_SHORTEST_SECONDS = 1e-9


class Bounded(NamedTuple):
    """Contiguous arrays of one type and size. Where the bounds are equal, a value must have their very bits."""

    values: DeviceArray
    low: DeviceArray
    high: DeviceArray


class Timing(NamedTuple):
    """One run of the launchers for each turn. Taking a turn may bind them anew."""

    launchers: Sequence[Launcher]
    turns: Iterable[object]
    #: The time is divided by this.
    runs: int
    #: It is left out if every one before it took longer than this.
    limit: float = math.inf


class _Opened(NamedTuple):
    connection: Connection
    memory: Memory
    builder: Builder


class AgentDevice(ShaderDevice):
    """Starts its agent when first used. If that one is lost, so are the arrays, and the caller must connect again."""

    array_type = Array
    chains_flush = True

    def __init__(self, target: Target, address: Address, connect: Callable[[], Connection]) -> None:
        self.info, self.address, self.queue = target.info, address, object()
        self._target, self._connect, self.remote_cores = target, connect, target.cores
        self._state: _Opened | None = None
        self._opening = threading.Lock()

    @property
    def _opened(self) -> _Opened:
        with self._opening:
            if self._state is None:
                own = self._connect()
                self._state = _Opened(own, Memory(own, self.spare_limit), Builder(own, self._target))
            return self._state

    @property
    def connection(self) -> Connection:
        return self._opened.connection

    def close(self) -> None:
        """Ends the agent now, and not only when the device is no longer referred to."""
        if self._state:
            self._state.connection.close()

    def finish(self) -> None:
        self.connection.ask(Command.FINISH)

    def flush(self) -> None:
        self.connection.send(Command.FLUSH)
        self.connection.flush()

    def _buffer(self, size: int, reusable: bool) -> AgentBuffer:
        return self._opened.memory.allocate(size)

    def binary_key(self, launch: Launch) -> str:
        """What is stored for an agent has a form of its own. A Vulkan pipeline serves every grid."""
        usual = [self.info.key, self.info.driver, launch.code] if self._target.vulkan else super().binary_key(launch)
        return digest(["agent", usual], 32)

    def launchers(self, plan: Plan, binaries: Binaries | None) -> list[Launcher]:
        return [*self._opened.builder.launchers(self, plan, binaries)]

    def warm(self, plan: Plan, binaries: Binaries) -> None:
        """To give a binary PoCL compiles a kernel once more. Its own cache, on the agent's machine, spares that."""
        self._opened.builder.launchers(self, plan, binaries, fetch=not self.info.driver.startswith(POCL))

    def chain(self, launchers: Sequence[Launcher], fixed: Collection[Launcher] = ()) -> Callable[[], None]:
        return Chain(self.connection, launchers, fixed)

    def seconds(self, launchers: Sequence[Launcher], turns: Iterable[object]) -> float:
        return self.timings([Timing(launchers, turns, 1)])[0]

    def times(self, runs: Sequence[tuple[Sequence[Launcher], int]]) -> list[float]:
        return self.timings([Timing(launchers, range(count), 1) for launchers, count in runs]) if runs else []

    def timings(self, timings: Sequence[Timing]) -> list[float]:
        """All go out at once. The agent itself leaves out those whose limit is passed."""
        connection, results = self.connection, list[bytes]()
        with connection.together():
            # All are recorded first, so that the device does not idle between two of them.
            chains = [self._recorded(timing) for timing in timings]
            for timing, (chain, repeats) in zip(timings, chains, strict=True):
                if chain:
                    connection.send(Command.TIME, chain.id, repeats, timing.runs, timing.limit, then=results.append)
            connection.wait()
        answers, found = iter(results), list[float]()
        for timing, (chain, _) in zip(timings, chains, strict=True):
            result = next(answers) if chain else bytes(8)
            if result or not found or timing.limit == math.inf:
                found.append(self._duration(connection.number("d", result)))
        return found

    def _recorded(self, timing: Timing) -> tuple[Handle | None, int]:
        """A chain, unless there is nothing to run, and how often to repeat it."""
        launchers: Sequence[Any] = timing.launchers
        runs = [[launcher.step for launcher in launchers] for _ in timing.turns]
        if not (runs and launchers):
            return None, 0
        repeats = len(runs) if all(steps == runs[0] for steps in runs) else 1
        return record(self.connection, runs[: len(runs) // repeats]), repeats

    def stopwatch(self, work: Callable[[], object], calls: int = 1) -> float:
        """By the agent's clock, and without the host's share, since the agent has all of the work before it begins."""
        connection, times = self.connection, list[bytes]()
        with connection.together():
            connection.send(Command.FINISH, then=times.append)
            for _ in range(calls):
                work()
            times.append(connection.ask(Command.FINISH))
        began, ended = map(functools.partial(connection.number, "d"), times)
        return self._duration(ended - began) / calls

    def _duration(self, seconds: float) -> float:
        if not 0 <= seconds < math.inf:
            self.connection.distrust(f"carried a time of {seconds} s")
        return max(seconds, _SHORTEST_SECONDS)

    def all_within(self, checks: Sequence[Bounded]) -> bool:
        """Waits for all work, and compares the arrays where they are, in one round trip."""
        connection, results = self.connection, list[bytes]()
        with connection.together():
            for check in checks:
                places = [number for array in check for number in (array.base_data.handle.id, array.offset)]
                dtype = check.values.dtype
                numbers = (
                    math.prod(check.values.shape) * dtype.itemsize,
                    dtype.itemsize,
                    _NUMBER_KINDS.get(dtype.kind, 0),
                )
                connection.send(Command.COMPARE, *places, *numbers, then=results.append)
            self.finish()
        return all(connection.number("I", result) == 1 for result in results)
