"""Runs the command line in this process, and builds what it exports."""

import json
import shlex
import shutil
import subprocess
from functools import cache

import pytest
from click.testing import CliRunner

from kernwright.cli import main

STRICT_C = "-std=c99 -Wall -Wextra -Werror -pedantic -Wshadow -Wconversion"

SCALE_OPERATOR = '''
import kernwright

scale = kernwright.custom_op(
    "scale",
    template="""// "quoted", back\\\\slash, what?? \N{MICRO SIGN}s, {{ "long " * 1000 }}
    kernel void scale_it(global const float *x, global const float *name, global float *y) {
        y[get_global_id(0)] = {{ factor }} * x[get_global_id(0)] + name[0];
    }""",
    scalars={"factor": 2},
    grid=lambda x: (x.size,),
    reference=lambda x, name, factor: factor * x + name[0],
)
'''


def run(line, status=0):
    """Fails on another exit status, and on any exception that a user would see as a traceback."""
    result = CliRunner().invoke(main, shlex.split(line), prog_name="kernwright", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def device_file(path, *devices):
    path.write_text(json.dumps([device.to_json() for device in devices]))
    return path


@cache
def _can_build():
    if not all(map(shutil.which, ("make", "cc", "c++"))):
        return False
    return not subprocess.run(["cc", "-E", "-"], input=b"#include <CL/cl.h>", capture_output=True).returncode


def call(*command, status=0, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **settings)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def compile_c(*arguments):
    if not _can_build():
        pytest.skip("needs make, a C and a C++ compiler, and the OpenCL headers")
    return call(*arguments)


def make(folder, *variables):
    return compile_c("make", "-C", folder, f"CFLAGS={STRICT_C}", *variables)
