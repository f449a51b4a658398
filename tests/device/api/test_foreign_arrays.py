"""Other libraries' arrays on the host."""

import numpy as np
import pytest

import kernwright
from kernwright import ops

X = np.arange(6, dtype="f4").reshape(2, 3)


class Exported:
    """It has DLPack, and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Parameter:
    """As PyTorch's, which refuses NumPy until it is detached."""

    requires_grad = True

    def __init__(self, array):
        self.detach = lambda: array

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("it requires grad")


def torch_parameter(array):
    torch = pytest.importorskip("torch")
    return torch.nn.Parameter(torch.from_numpy(array))


@pytest.mark.parametrize("wrap", [Exported, Parameter, torch_parameter])
def test_as_inputs_and_constants(device, wrap):
    np.testing.assert_array_equal(ops.gemm(wrap(X), kernwright.constant(wrap(X.T))), X @ X.T)
    np.testing.assert_array_equal(device.to_device(wrap(X.T)).get(), X.T)


def test_as_out(device):
    out = Exported(result := np.zeros_like(X))
    assert ops.elementwise(X, function="neg", out=out) is out
    with pytest.raises(kernwright.InvalidArgumentError, match="detach"):
        ops.elementwise(X, function="abs", out=Parameter(result))
    np.testing.assert_array_equal(result, -X)


def test_memory_that_the_host_cannot_reach_is_refused(device):
    def refuse(**_):
        raise BufferError("it is on another device")

    (foreign := Exported(X)).__dlpack__ = refuse
    with pytest.raises(kernwright.InvalidArgumentError, match=r"x is 'a Exported'.*another device"):
        ops.softmax(foreign)
