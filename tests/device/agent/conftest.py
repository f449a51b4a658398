import sys

import pytest

import kernwright
from tests.agents import APIS, built_agent
from tests.back_ends import device_with


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the agent runs on Linux and Android")
    return built_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(params=APIS)
def remote(request, agent):
    """A device of each API, through the agent."""
    device_with(request.param)
    device = kernwright.connect([agent], request.param)
    yield device
    device.close()
