import pytest


@pytest.fixture
def cpu(device):
    if (device.info.kind, device.info.api) != ("cpu", "opencl"):
        pytest.skip("crashes, overruns and hangs are caused only on a CPU")
    return device
