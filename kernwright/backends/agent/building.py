"""Turns a plan into launchers, in at most one round trip."""

import functools
from collections.abc import Callable, Mapping

from kernwright.backends.agent.connection import Connection
from kernwright.backends.agent.launches import AgentLauncher, record
from kernwright.backends.agent.programs import Program, Stored, from_source
from kernwright.backends.agent.target import Target
from kernwright.backends.agent.wire import Command
from kernwright.backends.device import BUFFER_ALIGNMENT, Device, DeviceArray
from kernwright.backends.shader_device import PROGRAMS_KEPT, group_counts
from kernwright.core.plan import Launch, Plan
from kernwright.core.tensor import TensorSpec
from kernwright.store.binaries import Binaries


class Builder:
    """A binary is stored only once its kernel is known to build and to fit. Loading it then needs no answer."""

    def __init__(self, connection: Connection, target: Target) -> None:
        self._connection, self._target = connection, target
        self._programs: dict[str, Program] = {}

    def launchers(
        self, device: Device, plan: Plan, binaries: Binaries | None, fetch: bool = True
    ) -> list[AgentLauncher]:
        """Without `fetch`, what is stored only says that the kernel builds."""
        if self._target.info.api != "opencl":
            for launch in plan.launches:
                group_counts(launch, self._target.info)
        by_key = {device.binary_key(launch): launch for launch in plan.launches}
        stored = {key: Stored.unpacked(None if binaries is None else binaries.get(key)) for key in by_key}
        with self._connection.together():
            new = {launch.code: key for key, launch in by_key.items() if launch.code not in self._programs}
            programs = self._programs | self._started({key: by_key[key] for key in new.values()}, stored, binaries)
            unstored = {key: launch for key, launch in by_key.items() if stored[key] is None}
            if binaries is not None:
                self._store(device, plan, unstored, programs, binaries, fetch)
            elif untried := [launch for launch in unstored.values() if launch.code in new]:
                for launch in untried:
                    self._try(device, plan, launch, programs[launch.code], run=False)
                self._connection.wait()
            self._programs = dict(list(programs.items())[-PROGRAMS_KEPT:])
        views = {buffer.name for buffer in plan.with_role("view")}
        return [AgentLauncher(self._connection, self._target, programs[own.code], own, views) for own in plan.launches]

    def _started(
        self, launches: Mapping[str, Launch], stored: Mapping[str, Stored | None], binaries: Binaries | None
    ) -> dict[str, Program]:
        missing = [key for key in launches if stored[key] is None]
        fresh = dict(zip(missing, from_source(self._target, [launches[key] for key in missing]), strict=True))
        return {
            launch.code: Program(
                self._connection, self._target, launch, stored[key] or fresh[key], _forgetting(binaries, key)
            )
            for key, launch in launches.items()
        }

    def _store(
        self,
        device: Device,
        plan: Plan,
        launches: Mapping[str, Launch],
        programs: Mapping[str, Program],
        binaries: Binaries,
        fetch: bool,
    ) -> None:
        fetched = dict.fromkeys(launches, b"")
        for key, launch in launches.items():
            program = programs[launch.code]
            self._try(device, plan, launch, program, run=self._compiles_at_launch(launch))
            if fetch:
                keep = functools.partial(fetched.__setitem__, key)
                self._connection.send(Command.BINARY, program.handle.id, then=keep)
        if launches:
            self._connection.wait()
        for key, binary in fetched.items():
            binaries[key] = Stored(programs[launches[key].code].spirv, binary).packed()

    def _compiles_at_launch(self, launch: Launch) -> bool:
        """PoCL does, and only then has all of the binary. A user's kernel is not run: on zeros it might never end."""
        info = self._target.info
        return (info.api, info.kind) == ("opencl", "cpu") and all(own.kind != "pointer" for own in launch.arguments)

    def _try(self, device: Device, plan: Plan, launch: Launch, program: Program, run: bool) -> None:
        """Records the launch, which holds the kernel against the device's limits, and may run it on zeros."""
        used = {argument.buffer for argument in launch.arguments}
        specs = {own.name: own.spec for own in plan.buffers if own.name in used}
        arrays = {name: _zeros(device, spec) if run else _token(device, spec) for name, spec in specs.items()}
        launcher = AgentLauncher(self._connection, self._target, program, launch, ())
        launcher.bind(arrays)
        chain = record(self._connection, [[launcher.step]])
        if run:
            self._connection.send(Command.REPLAY, chain.id)
            self._connection.send(Command.FINISH, then=lambda _: None)


def _forgetting(binaries: Binaries | None, key: str) -> Callable[[], None]:
    """An empty entry counts as missing, so the next load stores a new binary."""
    return lambda: None if binaries is None else binaries.__setitem__(key, b"")


def _zeros(device: Device, spec: TensorSpec) -> DeviceArray:
    reach = spec.reach
    whole = device.allocate(TensorSpec(max(len(reach), 1) * spec.itemsize + BUFFER_ALIGNMENT, "u8"))
    whole.base_data.memory.clear(whole.base_data)
    return device.view(whole, spec, -reach.start * spec.itemsize)


def _token(device: Device, spec: TensorSpec) -> DeviceArray:
    """Stands for a tensor in a launch that will not run."""
    return device.allocate(TensorSpec(BUFFER_ALIGNMENT // spec.itemsize, spec.dtype))
