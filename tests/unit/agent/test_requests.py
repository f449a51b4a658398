"""The agent's side of the protocol, under the address and undefined-behaviour sanitizers. It needs no device."""

import io
import math
import shutil
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from kernwright.backends.agent import wire
from kernwright.backends.agent.wire import Command, Status, encode, request
from kernwright.native.agent import agent_files
from tests.agents import EDGES, damaged, seeded
from tests.commands import call

INVALID = 3
A, B, PROGRAM, CHAIN = range(1, 5)
OPENING = [(Command.LOAD, 0), (Command.OPEN, 0), (Command.ALLOCATE, A, 64), (Command.ALLOCATE, B, 64)]


def launch(*arguments, program=PROGRAM):
    head = struct.pack("<IIQI3Q3II", 1, 0, program, 1, 8, 1, 1, 8, 1, 1, len(arguments))
    return head + b"".join(struct.pack("<IIQQQq", *own) for own in arguments)


EVERY_COMMAND = [
    *OPENING,
    (Command.ASK, 0, 1, 2, 0),
    (Command.CPU_FLAGS,),
    (Command.CLEAR, A, 0, 64),
    (Command.WRITE, A, 8, b"abcde"),
    (Command.COPY, B, 1, A, 8, 56),
    (Command.READ, B, 0, 7),
    (Command.COMPARE, A, 0, B, 32, A, 0, 32, 4, 2),
    (Command.BUILD, PROGRAM, b"name", b"kernel", b"binary", *[1] * 8),
    (Command.BINARY, PROGRAM),
    (Command.RECORD, CHAIN, launch((0, 4, A, 0, 64, 0), (1, 4, B, 16, 48, 0), (2, 4, 0, 0, 0, -1)) + launch()),
    (Command.REPLAY, CHAIN),
    (Command.TIME, CHAIN, 6, 3, math.inf),
    (Command.FLUSH,),
    (Command.FINISH,),
    (Command.FREE, B),
]


def one_request(commands):
    return request(b"".join(encode(*own) for own in commands), wants_reply=True)


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Gives the replies to each stream of requests. It fails at whatever the sanitizers find, leaks included."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("fuzzed")
    for name, text in agent_files().items():
        (folder / name).write_text(text)
    sources = [Path(__file__).with_name("fuzzed.c"), "commands.c", "compare.c", "objects.c", "wire.c", "runtime.c"]
    call("cc", "-g", "-I.", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *sources, "-ldl", cwd=folder)

    def served(*streams):
        cases = tmp_path_factory.mktemp("streams")
        for number, stream in enumerate(streams):
            (cases / str(number)).write_bytes(stream)
        call(folder / "a.out", *range(len(streams)), cwd=cases)
        return [replies_in((cases / f"{number}.out").read_bytes()) for number in range(len(streams))]

    return served


def replies_in(content):
    stream, replies = io.BytesIO(content), []
    while stream.tell() < len(content):
        replies.append(wire.read_reply(stream))
    return replies


def test_every_command(serve):
    assert {own[0] for own in EVERY_COMMAND} == set(Command)
    [[(status, text, results)]] = serve(one_request(EVERY_COMMAND))
    devices, answer, _, read, within, from_binary, binary, seconds, _ = results
    assert (status, text, answer, read) == (Status.OK, "", b"seven b", b"\0abcde\0")
    assert struct.unpack("<IIIId", devices + within + from_binary + binary + seconds) == (1, 1, 0, 0, 2.0)


def test_a_failure_is_told_once_and_stops_no_later_command(serve):
    broken = (Command.BUILD, PROGRAM, b"name", b"nonsense", b"", *[0] * 8), (Command.RECORD, CHAIN, launch())
    first = one_request([*OPENING, *broken, (Command.READ, A, 60, 5), (Command.READ, A, 60, 4)])
    [replies] = serve(first + one_request([]) + one_request([(Command.REPLAY, CHAIN)]))
    assert [reply.status for reply in replies] == [Status.BUILD_FAILED, Status.OK, Status.BUILD_FAILED]
    assert replies[0].results[1:] == [b"", b"", bytes(4)]
    assert replies[2].text.endswith("no kernel")


def test_a_chain_cannot_run_once_its_buffer_is_freed(serve):
    [[reply]] = serve(one_request([*EVERY_COMMAND, (Command.REPLAY, CHAIN)]))
    assert (reply.status, reply.text) == (INVALID, f"there is no chain with the id {CHAIN}")


def test_a_slow_kernel_is_timed_no_further(serve):
    timings = [(Command.TIME, CHAIN, 3, 1, limit) for limit in (0.0, 2.9, 3.0)]
    [[_, reply]] = serve(one_request(EVERY_COMMAND[:-1]) + one_request(timings))
    assert reply.results == [struct.pack("<d", 3), b"", struct.pack("<d", 3)]


@pytest.mark.parametrize("dtype", ["u1", "i1", "f2", "i4", "f4", "u8", "i8"])
def test_comparing_orders_numbers_as_numpy_does(serve, dtype):
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    triples = [own for own in np.frombuffer(rng.bytes(300 * dtype.itemsize), dtype).reshape(-1, 3) if all(own == own)]
    size, kind = dtype.itemsize, "uif".index(dtype.kind)
    compare = (Command.COMPARE, A, 0, A, size, A, 2 * size, size, size, kind)
    [[reply]] = serve(
        one_request([*OPENING, *(c for own in triples for c in [(Command.WRITE, A, 0, own.tobytes()), compare])])
    )
    assert [any(result) for result in reply.results[1:]] == [low <= value <= high for value, low, high in triples]


def test_a_length_past_the_limit_is_refused_before_any_of_it_is_read(serve):
    [[reply]] = serve(wire.MARKER + struct.pack("<II", 1, wire.LONGEST_MESSAGE + 1))
    assert reply.status == Status.MALFORMED


def with_other_fields(command, rng):
    """Still well formed, so that the checks behind the parser are reached."""
    number, *values = command
    for at, letter in enumerate(wire.FIELDS[number]):
        if rng.random() < 0.3:
            edge = rng.choice([*EDGES, *range(70)]) % 256 ** struct.calcsize(letter)
            values[at] = damaged(values[at], rng) if letter == "s" else edge
    return (number, *values)


def test_fuzzed_requests(serve):
    rng, count = seeded(1500)
    streams = []
    for _ in range(count):
        commands = [*EVERY_COMMAND, *rng.choices(EVERY_COMMAND, k=12)]
        commands = [with_other_fields(own, rng) if rng.random() < 0.2 else own for own in commands]
        if rng.random() < 0.3:
            commands.insert(rng.randrange(len(commands)), commands.pop(rng.randrange(len(commands))))
        stream = b"".join(one_request([own]) for own in commands) if rng.random() < 0.5 else one_request(commands)
        streams.append(damaged(stream, rng) if rng.random() < 0.3 else stream)
    statuses = Counter(reply.status for replies in serve(*streams) for reply in replies)
    assert all(statuses[own] > count / 100 for own in (Status.OK, INVALID, Status.BUILD_FAILED, Status.MALFORMED))
