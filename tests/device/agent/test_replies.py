"""The host's side of the protocol: whatever comes over the link gives a result or an error of ours."""

import io
import shlex
import struct
import sys
from collections import Counter

import numpy as np
import pytest

import kernwright
from kernwright.algorithms.variants import Variants
from kernwright.backends.agent import Agent, reopen, wire
from kernwright.backends.agent.device import Bounded
from kernwright.operators.copy import Copy
from kernwright.runtime.executor import Executor
from tests.agents import APIS, damaged, seeded
from tests.back_ends import device_with

GREETING = wire.GREETING + struct.pack("<III", wire.VERSION, 4, 8)


def saying(path):
    """A command that prints a file, and then only listens."""
    return "sh", "-c", 'cat "$0"; exec cat >/dev/null', str(path)


def reply(*results, status=0, text=b""):
    body = b"".join(struct.pack("<I", len(own)) + own + bytes(-len(own) % 4) for own in (text, *results))
    return wire.MARKER + struct.pack("<II", status, len(body)) + body


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
@pytest.mark.parametrize(
    ("said", "told"),
    [
        (b"", "ended before an agent answered"),
        (b"Welcome to \x1b[2Jthe board\n" + GREETING, r"printed 'Welcome to \\x1b\[2Jthe board' in place of"),
        (GREETING.replace(b"\n", b"\r\n"), "changes line ends"),
        (wire.GREETING + struct.pack("<III", 2, 4, 8), "an agent of protocol 2"),
        (GREETING + b"a driver's warning", "must keep standard error apart"),
        (GREETING + wire.MARKER + struct.pack("<II", 0, 2**32 - 1), "claims to have 4,294,967,295 bytes"),
        (GREETING + wire.MARKER + struct.pack("<III", 0, 4, 9), "a field that is longer than the reply"),
        (GREETING + reply(), "0 results for 1 questions"),
        (GREETING + reply(b"ab"), "2 bytes in place of a number"),
        (GREETING + reply(b"\xff" * 4), "claims 4,294,967,295 devices"),
        (GREETING + reply(b"", status=1, text=b"no driver"), "(?s)No working device.*opencl: no driver.*gles: no"),
        (GREETING + reply(status=101, text=b"Aborted"), r"opencl: the agent ended \(Aborted\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_came(said, told, tmp_path):
    (tmp_path / "said").write_bytes(said)
    with pytest.raises(kernwright.DeviceError, match=told):
        kernwright.connect(saying(tmp_path / "said"))


def test_a_command_that_fails_is_quoted():
    with pytest.raises(kernwright.DeviceError, match=r"\(status 1\): adb: no devices/emulators found"):
        kernwright.connect([sys.executable, "-c", "exit('adb: no devices/emulators found')"])
    with pytest.raises(kernwright.DeviceError, match="`/no/such/adb shell` cannot be run"):
        kernwright.connect("/no/such/adb shell")


def with_damaged_results(said, rng):
    """Still well framed, so that the checks behind the parser are reached."""
    stream, replies = io.BytesIO(said[len(GREETING) :]), []
    while stream.tell() < len(said) - len(GREETING):
        replies.append(wire.read_reply(stream).results)
    for results in rng.choices(replies, [len(own) for own in replies], k=rng.randint(1, 4)):
        at = rng.randrange(len(results))
        results[at] = damaged(results[at], rng)
    return said[: len(GREETING)] + b"".join(reply(*own) for own in replies)


def use(device, plan):
    """Every command that has a result."""
    arrays = [device.to_device(np.ones(64, np.float32)), device.empty([64])]
    executor = Executor(device, plan, {})
    assert 0 < device.stopwatch(lambda: executor.run(arrays)) < np.inf
    assert 0 < executor.seconds(range(2)) < np.inf
    device.all_within([Bounded(arrays[1], arrays[0], arrays[0])])
    assert arrays[1].get().shape == (64,)


def outcomes(said, path, attempt, count):
    """What is damaged differs between machines, so it goes on past the count while only one outcome has come."""
    rng, count = seeded(count)
    seen = Counter()
    while seen.total() < (count if len(seen) == 2 else count + 500):
        path.write_bytes(rng.choice([damaged, with_damaged_results, with_damaged_results])(said, rng))
        try:
            attempt()
            seen["result"] += 1
        except (kernwright.DeviceError, kernwright.UnsupportedError):
            seen["error"] += 1
    return set(seen)


def recording(agent, path):
    """The agent, until it has been heard once. From then on, the file that holds what it said."""
    live, played = f'{shlex.quote(str(agent))} | tee "$0"', saying(path)[2]
    return "sh", "-c", f'if [ -e "$0" ]; then {played}; else {live}; fi', str(path)


@pytest.mark.parametrize("api", APIS)
def test_fuzzed_descriptions(api, agent, tmp_path, monkeypatch):
    device_with(api)
    monkeypatch.setattr("kernwright.backends.agent.target._builds", lambda *_: False)
    command = recording(agent, path := tmp_path / "said")
    assert Agent(command).devices_of(api)
    assert outcomes(path.read_bytes(), path, lambda: Agent(command).devices_of(api), 10) == {"result", "error"}


def test_fuzzed_results(agent, tmp_path):
    device_with("gles")
    command = recording(agent, path := tmp_path / "said")
    [listed, *_] = Agent(command).devices_of("gles")
    variants = Variants(Copy().problem(kernwright.TensorSpec(64, np.float32)), listed.info)
    plan = variants.plan(variants.default)

    def attempt():
        device = reopen(listed.address)
        try:
            use(device, plan)
        finally:
            device.close()

    path.unlink()
    attempt()
    assert outcomes(path.read_bytes(), path, attempt, 40) == {"result", "error"}
