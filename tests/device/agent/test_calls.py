"""Calls and networks on a device that is reached through the agent, over a pipe."""

import numpy as np
import pytest

import kernwright
from kernwright import ops
from tests.back_ends import device_with


def test_a_device_is_described_as_it_is_without_the_agent(remote):
    assert remote.info == device_with(remote.info.api).info


def test_calls_on_host_arrays_and_on_device_arrays(remote):
    x = np.random.default_rng(0).standard_normal((6, 40), np.float32)
    expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    np.testing.assert_allclose(ops.softmax(x, device=remote), expected, rtol=1e-5)
    there = remote.to_device(x)
    np.testing.assert_allclose(ops.softmax(there).get(), expected, rtol=1e-5)


@pytest.mark.parametrize("command", ["", [], [""], 3, ["a\0b"], "ssh 'board", [3]])
def test_what_is_no_command(command):
    with pytest.raises(kernwright.InvalidArgumentError, match="a command that starts the agent"):
        kernwright.connect(command)
