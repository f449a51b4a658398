import sys

import pytest

import kernwright
from tests.agents import APIS, Cable, built_agent, processes_of
from tests.back_ends import device_with


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the agent runs on Linux and Android")
    return built_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def unprobed(monkeypatch):
    """A probe takes a process of its own, and the tests of whole commands cover it."""
    monkeypatch.setattr("kernwright.backends.discovery._probe", lambda address: None)


@pytest.fixture(params=APIS)
def remote(request, agent, unprobed):
    """A device of each API, through the agent."""
    device_with(request.param)
    device = kernwright.connect([agent], request.param)
    yield device
    device.close()


@pytest.fixture
def cable(agent, tmp_path):
    made = Cable(agent, tmp_path / "cable")
    yield made
    if processes_of(made.program):
        made.end_agents()


@pytest.fixture
def cpu(cable, unprobed):
    """OpenCL's CPU, on which kernels can crash and hang, at the end of a cable."""
    if device_with("opencl").info.kind != "cpu":
        pytest.skip("crashes, overruns and hangs are caused only on a CPU")
    device = kernwright.connect(cable.command, "opencl")
    yield device
    device.close()
