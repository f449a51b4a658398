"""Builds agents, and puts things between them and the host."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.commands import STRICT_C, call, run

APIS = ("opencl", "vulkan", "gles")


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
