"""Finding an agent's devices, and reaching one of them again."""

import contextlib
import functools
from collections.abc import Iterator

from kernwright.backends.agent.connection import Connection
from kernwright.backends.agent.device import AgentDevice
from kernwright.backends.agent.target import Target, describe, load_driver
from kernwright.backends.agent.wire import Command
from kernwright.backends.device import Address, Device, LinkLostError
from kernwright.core.errors import DeviceError


class Agent:
    """A command that starts agents. Each API is listed by one of its own, so that a broken driver hides no other."""

    def __init__(self, command: tuple[str, ...]) -> None:
        self.command = command
        #: Why an API, or one of its devices, is of no use.
        self.notes: list[str] = []
        self._listed: dict[str, list[Device]] = {}

    def devices_of(self, api: str) -> list[Device]:
        if api not in self._listed:
            with contextlib.closing(Connection(self.command)) as connection, connection.starting():
                self._listed[api] = self._list(connection, api)
        return self._listed[api]

    def _list(self, connection: Connection, api: str) -> list[Device]:
        found: list[Device] = []
        count = 0
        with self._noting(api):
            count = load_driver(connection, api)
        for index in range(count):
            with self._noting(api):
                target = describe(connection, self.command, api, index)
                # A machine has one processor, however many drivers list it.
                if target and (target.info.kind != "cpu" or all(target.info != own.info for own in found)):
                    address = Address(api, (index,), self.command, target.identity)
                    found.append(AgentDevice(target, address, functools.partial(_opened, address)))
        return found

    @contextlib.contextmanager
    def _noting(self, api: str) -> Iterator[None]:
        try:
            yield
        except LinkLostError:
            raise
        except DeviceError as error:
            self.notes.append(f"{api}: {error}")


def reopen(address: Address) -> AgentDevice:
    connection, target = _reach(address)
    return AgentDevice(target, address, lambda: connection)


def _opened(address: Address) -> Connection:
    return _reach(address)[0]


def _reach(address: Address) -> tuple[Connection, Target]:
    """A new agent, with the device open."""
    [index], connection = address.position, Connection(address.agent)
    with contextlib.ExitStack() as unless_opened, connection.starting():
        unless_opened.callback(connection.close)
        listed = index < load_driver(connection, address.api)
        target = describe(connection, address.agent, address.api, index) if listed else None
        if not target or target.identity != address.identity:
            found = target.identity if target else "no such device"
            raise LinkLostError(f"the link {connection.name} led to {address.identity}, and now leads to {found}")
        connection.send(Command.OPEN, index)
        connection.wait()
        unless_opened.pop_all()
    return connection, target
