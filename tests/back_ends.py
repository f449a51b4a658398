"""Devices by back end, for tests that run on more than the default one."""

import subprocess
import sys
import textwrap

import pytest

import kernwright
from kernwright.backends.discovery import _devices_of, child_environment


def device_with(api):
    """Skips where no driver lists a device. One that is listed and does not work is a failure."""
    if not _devices_of(api):
        pytest.skip(f"no {api} driver lists a device")
    default = kernwright.get_device()
    return default if default.info.api == api else kernwright.get_device(api)


def in_new_process(code, **environment):
    """What a program prints. It must end well and put nothing on stderr."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    variables = {**child_environment(), "KERNWRIGHT_DEVICE": "", **environment}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
