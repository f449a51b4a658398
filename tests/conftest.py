import contextlib
import os
import sys

import pytest

import kernwright
from kernwright.backends.vulkan.functions import VulkanError
from kernwright.backends.vulkan.instance import has_validation_layers
from kernwright.store.home import cache_path


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow or thorough")


def pytest_configure(config):
    """Whatever Vulkan's validation layers find then fails the test, in worker processes too."""
    with contextlib.suppress(VulkanError):
        if has_validation_layers():
            os.environ.setdefault("KERNWRIGHT_VULKAN_VALIDATE", "1")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(map(item.get_closest_marker, ("slow", "thorough"))) and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: give --slow to run it"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets an empty database and cache, and none touches the user's."""
    monkeypatch.setenv("KERNWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KERNWRIGHT_SHIPPED", "0")
    return tmp_path / "home"


@pytest.fixture(scope="session")
def _probed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNWRIGHT_HOME", str(tmp_path_factory.mktemp("probe")))
        return kernwright.get_device(), cache_path() / "devices"


@pytest.fixture
def device(_probed, home):
    """The default device. Its probe is copied into the test's home, so that child processes need not repeat it."""
    found, probes = _probed
    (home / "cache" / "devices").mkdir(parents=True)
    for probe in probes.glob("*"):
        (home / "cache" / "devices" / probe.name).write_bytes(probe.read_bytes())
    return found


@pytest.fixture
def opencl(device):
    """The default device, for tests of what only OpenCL has."""
    if device.info.api != "opencl":
        pytest.skip("the default device is not an OpenCL one")
    return device


@pytest.fixture
def switch_often():
    """Makes threads take turns every few instructions, so that a race shows."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)
