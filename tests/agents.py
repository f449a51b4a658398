"""Builds agents, and puts things between them and the host."""

import contextlib
import itertools
import os
import random
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from kernwright.tuner.session import Session
from tests.commands import STRICT_C, call, run
from tests.examples import DEPTH

APIS = ("opencl", "vulkan", "gles")
#: Where sums and conversions of lengths go wrong.
EDGES = [2**bits + step for bits in (0, 7, 8, 20, 26, 31, 32, 63, 64) for step in (-8, -4, -1, 0, 1)]


def built_agent(folder, flags="", *variables):
    """As a user builds it, but with every warning an error."""
    if not all(map(shutil.which, ("make", "cc"))):
        pytest.skip("needs make and a C compiler")
    run(f"agent -o {shlex.quote(str(folder))}")
    call("make", "-C", folder, f"CFLAGS={STRICT_C} {flags}", *variables)
    return folder / "kernwright-agent"


def processes_of(program):
    """The ids of the processes that run this very file."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if (folder / "exe").readlink() == program:
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def seeded(count):
    """A generator, and how many cases to draw from it."""
    rng = random.Random(os.environ.get("KERNWRIGHT_TEST_SEED", "0"))
    return rng, round(count * DEPTH)


def damaged(content, rng):
    """With a few bytes changed, words set to edge values, or parts cut out or repeated."""
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, kind = rng.randrange(len(content) + 1), rng.random()
        if kind < 0.3:
            content[at : at + 1] = rng.randbytes(1)
        elif kind < 0.8:
            content[at & ~3 : (at & ~3) + 4] = (rng.choice(EDGES) % 2**32).to_bytes(4, "little")
        elif kind < 0.9:
            del content[at : at + rng.choice([1, 4, 40, len(content)])]
        else:
            content[at:at] = content[at : at + rng.choice([1, 4, 40])]
    return bytes(content)


class Cable:
    """A link to an agent that can be pulled. It has its own copy of the program, and so knows its own agents."""

    def __init__(self, agent, folder, through=("sh", "-c")):
        folder.mkdir(exist_ok=True)
        self.program, self._plug = Path(shutil.copy(agent, folder)), folder / "plugged"
        plug, program = (shlex.quote(str(own)) for own in (self._plug, self.program))
        self.command = [*through, f"test -e {plug} && exec {program}; echo device offline >&2; exit 1"]
        self.option = f"--agent {shlex.quote(shlex.join(self.command))}"
        self.plug()

    def plug(self):
        self._plug.touch()

    def pull(self, how=signal.SIGKILL):
        """With SIGSTOP the link goes silent, and is not closed."""
        self._plug.unlink()
        self.end_agents(how)

    def end_agents(self, how=signal.SIGKILL):
        agents = sorted(processes_of(self.program))
        assert agents
        # All stop first, so that none lives to report the end of another.
        for number, own in itertools.product([signal.SIGSTOP, how], agents):
            with contextlib.suppress(ProcessLookupError):
                os.kill(own, number)


def after_two_trials(monkeypatch, action):
    note, noted = Session._note, itertools.count(1)

    def noting(*given):
        trial = note(*given)
        if next(noted) == 2:
            action()
        return trial

    monkeypatch.setattr(Session, "_note", noting)
