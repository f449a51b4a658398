"""One life of an agent. Commands pile up on the host, and cross the link together when an answer is needed."""

import contextlib
import io
import itertools
import os
import shlex
import struct
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NoReturn, cast

from kernwright.backends.agent import wire
from kernwright.backends.agent.wire import Command, Status
from kernwright.backends.device import FORKED, AgentCrashError, LinkLostError
from kernwright.core.errors import BuildError, DeviceError, RefusedError, UnsupportedError

#: For the link to come up, and for a driver to load.
_START_SECONDS = 120
#: Commands go out once there are this many bytes of them.
_BATCH_BYTES = 4 << 20
_LAST_WORDS = 400
_ERRORS: dict[int, type[DeviceError]] = {Status.BUILD_FAILED: BuildError, Status.OVER_LIMIT: RefusedError}


class Connection:
    """Several threads may use it. A command's failure is raised by the next `wait`, as a driver's queue would."""

    def __init__(self, command: Sequence[str]) -> None:
        self.name = f"`{shlex.join(command)}`"
        #: The seconds of silence after which the link counts as lost. Without it, a kernel may take any time.
        self.patience: float | None = None
        self.round_trips = self.bytes_sent = self.bytes_received = 0
        #: The ids of objects that are no longer needed. Finalizers add to it, since they may not take the lock.
        self.garbage: deque[int] = deque()
        self.new_id = itertools.count(1).__next__
        self._lock, self._held = threading.RLock(), 0
        self._outgoing = bytearray()
        self._receivers: list[Callable[[bytes], object]] = []
        #: The threads that sent something since the last reply, and the failures that they have yet to be told.
        self._senders: set[int] = set()
        self._untold: dict[int, DeviceError] = {}
        self._is_idle, self._owner = True, os.getpid()
        self._ending: DeviceError | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        try:
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        except OSError as error:
            self._log.close()
            raise LinkLostError(f"the agent's command {self.name} cannot be run: {error.strerror}") from None
        self._replies = cast(io.BufferedReader, self._child.stdout)
        self._stop = weakref.finalize(self, _stop, self._child, self._log, self._owner)
        with self.starting(), self._on_link("ended before an agent answered"):
            self.machine = wire.read_greeting(self._replies)

    def send(self, command: Command, *values: Any, then: Callable[[bytes], object] | None = None) -> None:
        """`then` is for a command that has a result, and gets it during a later `wait`. It is empty after a failure."""
        encoded = wire.encode(command, *values)
        if len(encoded) > wire.LONGEST_MESSAGE:
            raise UnsupportedError(f"a kernel or a network of {len(encoded):,} bytes is too long to send to an agent")
        with self._lock:
            self._check()
            while self.garbage:
                self._add(wire.encode(Command.FREE, self.garbage.popleft()))
            self._add(encoded)
            self._senders.add(threading.get_ident())
            if then:
                self._receivers.append(then)

    def ask(self, command: Command, *values: Any) -> bytes:
        """Sends a command that has a result, and waits for that."""
        results: list[bytes] = []
        with self._lock:
            self.send(command, *values, then=results.append)
            self.wait()
        return results[0]

    def flush(self) -> None:
        """Lets the agent begin on what was sent."""
        with self._lock:
            if self._outgoing and not self._held:
                self._transmit(wants_reply=False)

    def wait(self) -> None:
        """One round trip, after which the agent has carried out all that was sent."""
        with self._lock:
            self._transmit(wants_reply=True)
            with self._on_link():
                reply = wire.read_reply(self._replies)
            self._note(reply)
            if failure := self._untold.pop(threading.get_ident(), None):
                raise failure

    def confirm(self) -> bool:
        """As `wait`, unless commands are being held back. It says whether it waited."""
        with self._lock:
            if not self._held:
                self.wait()
            return not self._held

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Keeps other threads out, and holds commands back, so that the agent has all before it begins on any."""
        with self._lock:
            self._held += 1
            try:
                yield
            finally:
                self._held -= 1

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Limits the wait for work that is known to be short."""
        return self._within(_START_SECONDS)

    @contextlib.contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        late = LinkLostError(f"the agent's command {self.name} gave no answer in {seconds} s")
        deadline = threading.Timer(seconds, self._cut, (late,))
        deadline.daemon = True
        deadline.start()
        try:
            yield
        finally:
            deadline.cancel()

    def number(self, letter: str, result: bytes) -> Any:
        """A result as the number with this letter of `struct`."""
        if len(result) != struct.calcsize(letter):
            self.distrust(f"carried {len(result)} bytes in place of a number")
        return struct.unpack(f"<{letter}", result)[0]

    def distrust(self, fault: str) -> NoReturn:
        self._end(LinkLostError(f"the link {self.name} {fault}"))

    def close(self) -> None:
        self._ending = self._ending or DeviceError(f"the connection {self.name} was closed")
        self._stop()

    def _check(self) -> None:
        if os.getpid() != self._owner:
            raise DeviceError(FORKED)
        if self._ending:
            raise type(self._ending)(*self._ending.args)

    def _add(self, encoded: bytes) -> None:
        if len(self._outgoing) + len(encoded) > (wire.LONGEST_MESSAGE if self._held else _BATCH_BYTES):
            self._transmit(wants_reply=False)
        self._outgoing += encoded

    def _transmit(self, wants_reply: bool) -> None:
        self._check()
        if self._is_idle and self._child.poll() is not None:  # Whatever ended it, it was not the work that follows.
            self._end(LinkLostError(self._how_it_ended("was lost")))
        message, self._outgoing, self._is_idle = wire.request(self._outgoing, wants_reply), bytearray(), False
        self.bytes_sent += len(message)
        assert self._child.stdin
        # An agent that has gone may have said why, and the next reply shows that.
        with self._on_link(), contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(message)
            self._child.stdin.flush()

    def _note(self, reply: wire.Reply) -> None:
        if reply.status == Status.CRASHED:
            self._end(AgentCrashError(": ".join([f"the agent ended ({reply.text})", *self._last_words()])))
        if reply.status == Status.MALFORMED:
            self.distrust("damaged a request on its way to the agent")
        receivers, senders = self._receivers, {*self._senders, threading.get_ident()}
        if len(reply.results) != len(receivers):
            self.distrust(f"carried {len(reply.results)} results for {len(receivers)} questions")
        self._receivers, self._senders, self._is_idle = [], set(), True
        self.round_trips += 1
        self.bytes_received += sum(map(len, reply.results))
        if reply.status != Status.OK:
            for thread in senders:
                self._untold.setdefault(thread, _ERRORS.get(reply.status, DeviceError)(reply.text))
        for receive, result in zip(receivers, reply.results, strict=True):
            receive(result)

    @contextlib.contextmanager
    def _on_link(self, loss: str = "was lost") -> Iterator[None]:
        try:
            with self._within(self.patience) if self.patience else contextlib.nullcontext():
                yield
        except (EOFError, OSError, ValueError):
            self._end(LinkLostError(self._how_it_ended(loss)))
        except wire.ProtocolError as error:
            self.distrust(str(error))
        except BaseException:  # After Ctrl-C it is not known where in the stream the two sides are.
            self._cut(DeviceError(f"the connection {self.name} was interrupted; connect again"))
            raise

    def _how_it_ended(self, loss: str) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        status = "" if self._child.returncode is None else f" (status {self._child.returncode})"
        return ": ".join([f"the link {self.name} {loss}{status}", *self._last_words()])

    def _last_words(self) -> list[str]:
        with contextlib.suppress(ValueError):  # Another thread has closed the log.
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS))
            return wire.plain(self._log.read(_LAST_WORDS)).splitlines()[-1:]
        return []

    def _cut(self, ending: DeviceError) -> None:
        """Any thread may call it. The first cause is the one that is told."""
        self._ending = self._ending or ending
        self._child.kill()

    def _end(self, ending: DeviceError) -> NoReturn:
        self._cut(ending)
        self._stop()
        assert self._ending
        raise self._ending from None


def _stop(child: "subprocess.Popen[bytes]", log: IO[bytes], owner: int) -> None:
    """The agent ends when its input does."""
    if os.getpid() != owner:
        return
    assert child.stdin and child.stdout
    with contextlib.suppress(OSError):
        child.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(3)
    child.kill()
    child.wait()
    child.stdout.close()
    log.close()


class Handle:
    """Names a buffer, a program or a chain in the agent, which frees that once this is no longer referred to."""

    __slots__ = ("_garbage", "id")

    def __init__(self, connection: Connection) -> None:
        self.id, self._garbage = connection.new_id(), connection.garbage

    def __del__(self) -> None:
        self._garbage.append(self.id)
