"""The bytes between the host and the agent. native/agent/wire.h is the other end.

Nothing that the agent sends is trusted: each length is held against a limit, or against what is left, before its use.
"""

import io
import struct
from enum import IntEnum
from typing import NamedTuple

VERSION = 1
LONGEST_MESSAGE = 64 << 20
#: Both hold line ends, which a terminal between the two sides would change.
GREETING, MARKER = b"\x89KWAGENT\r\n\x1a\n", b"KW\r\n"
APIS = ("opencl", "vulkan", "gles")

_HEADER, _MACHINE, _LENGTH = struct.Struct("<4sII"), struct.Struct("<III"), struct.Struct("<I")
_LONGEST_TEXT, _SHOWN = 8192, 200


class Command(IntEnum):
    """In the order of the table in native/agent/commands.c."""

    LOAD = 0
    ASK = 1
    OPEN = 2
    FREE = 3
    FLUSH = 4
    FINISH = 5
    ALLOCATE = 6
    CLEAR = 7
    WRITE = 8
    READ = 9
    COPY = 10
    COMPARE = 11
    BUILD = 12
    BINARY = 13
    RECORD = 14
    REPLAY = 15
    TIME = 16
    CPU_FLAGS = 17


#: Each command's fields, in the letters of `struct`. An s is a length and that many bytes.
FIELDS = {
    Command.LOAD: "I",  # API
    Command.ASK: "IIII",  # device, and a Question
    Command.OPEN: "I",  # device
    Command.FREE: "Q",  # any object
    Command.FLUSH: "",
    Command.FINISH: "",
    Command.ALLOCATE: "QQ",  # new buffer, size
    Command.CLEAR: "QQQ",  # buffer, start, size
    Command.WRITE: "QQs",  # buffer, start, content
    Command.READ: "QQQ",  # buffer, start, size
    Command.COPY: "QQQQQ",  # buffer and start of the target and of the source, size
    Command.COMPARE: "QQQQQQQII",  # buffer and start of the values and of both bounds, size, width, kind of number
    Command.BUILD: "QsssIIIIIIII",  # new program, name, code, binary, and the rest of a kw_source
    Command.BINARY: "Q",  # program
    Command.RECORD: "Qs",  # new chain, launches
    Command.REPLAY: "Q",  # chain
    Command.TIME: "QIId",  # chain, repeats, runs, limit
    Command.CPU_FLAGS: "",
}


class Status(IntEnum):
    """Those of `kw_status` and wire.h that the host tells apart."""

    OK = 0
    BUILD_FAILED = 5
    OVER_LIMIT = 6
    MALFORMED = 100
    CRASHED = 101


class ProtocolError(Exception):
    """What came is not what an agent sends. The text completes "the link ..."."""


class Machine(NamedTuple):
    """What the greeting says of the machine that the agent runs on."""

    cores: int
    pointer_bytes: int


class Reply(NamedTuple):
    #: The status and the text of the first command that failed.
    status: int
    text: str
    results: list[bytes]


def encode(command: Command, *values: int | float | bytes | memoryview) -> bytes:
    parts: list[bytes | memoryview] = [_LENGTH.pack(command)]
    for letter, value in zip(FIELDS[command], values, strict=True):
        if isinstance(value, bytes | memoryview):
            parts += [_LENGTH.pack(len(value)), value, bytes(-len(value) % 4)]
        else:
            parts.append(struct.pack(f"<{letter}", value))
    return b"".join(parts)


def request(commands: bytes | bytearray, wants_reply: bool) -> bytes:
    return _HEADER.pack(MARKER, wants_reply, len(commands)) + commands


def read_greeting(stream: io.BufferedIOBase) -> Machine:
    """Raises EOFError if nothing came. It waits for no more once the bytes cannot be a greeting."""
    seen = b""
    while len(seen) < len(GREETING) and GREETING.startswith(seen) and (byte := stream.read(1)):
        seen += byte
    if GREETING.startswith(seen) and seen != GREETING:
        raise EOFError
    if seen != GREETING:
        raise ProtocolError(_not_a_greeting(seen, stream))
    version, cores, pointer_bytes = _MACHINE.unpack(_exactly(stream, _MACHINE.size))
    if version != VERSION:
        raise ProtocolError(
            f"leads to an agent of protocol {version}, and this Kernwright speaks {VERSION}; "
            "build the agent again from the sources that `kernwright agent` writes"
        )
    if not cores or pointer_bytes not in (4, 8):
        raise ProtocolError("gave a damaged greeting")
    return Machine(cores, pointer_bytes)


def _not_a_greeting(seen: bytes, stream: io.BufferedIOBase) -> str:
    if seen.startswith(GREETING.partition(b"\r")[0]):
        return "changes line ends, as a terminal does; ask for none, as in `adb shell -T` or `ssh -T`"
    text = (seen + stream.read1(_SHOWN)).partition(GREETING[:8])[0]
    return (
        f"printed {text.decode(errors='replace').strip()!r} in place of the agent's greeting. Check the agent's path, "
        "use `adb shell -T` or `ssh -T`, and keep the shell's start-up files from printing to standard output"
    )


def read_reply(stream: io.BufferedIOBase) -> Reply:
    """Raises EOFError if the stream ends first."""
    marker, status, size = _HEADER.unpack(_exactly(stream, _HEADER.size))
    if marker != MARKER:
        raise ProtocolError("carried something else than the agent's reply; it must keep standard error apart")
    if not _LENGTH.size <= size <= LONGEST_MESSAGE + _LONGEST_TEXT + _LENGTH.size:
        raise ProtocolError(f"carried a reply that claims to have {size:,} bytes")
    text, *results = _fields(_exactly(stream, size))
    return Reply(status, plain(text[:_LONGEST_TEXT]), results)


def _fields(content: bytes) -> list[bytes]:
    fields, at = [], 0
    while at < len(content):
        start = at + _LENGTH.size
        length = int.from_bytes(content[at:start], "little")
        at = start + length + -length % 4
        if at > len(content):
            raise ProtocolError("carried a reply with a field that is longer than the reply")
        fields.append(content[start : start + length])
    return fields


def _exactly(stream: io.BufferedIOBase, size: int) -> bytes:
    if len(content := stream.read(size)) < size:
        raise EOFError
    return content


def plain(text: bytes) -> str:
    """Text from the other side, without the characters that would control a terminal."""
    return "".join(own for own in text.decode(errors="replace") if own.isprintable() or own in "\n\t").strip()
