"""Devices by back end, for tests that run on more than the default one."""

import pytest

import kernwright
from kernwright.backends.discovery import _devices_of


def device_with(api):
    """Skips where no driver lists a device. One that is listed and does not work is a failure."""
    if not _devices_of(api):
        pytest.skip(f"no {api} driver lists a device")
    default = kernwright.get_device()
    return default if default.info.api == api else kernwright.get_device(api)
