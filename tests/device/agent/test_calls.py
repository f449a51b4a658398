"""Calls and networks on a device that is reached through the agent, over a pipe."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernwright
from kernwright import ops
from kernwright.backends.agent.wire import VERSION, Command
from kernwright.backends.discovery import at_address
from kernwright.core.errors import BuildError
from tests.agents import processes_of
from tests.back_ends import device_with
from tests.commands import call
from tests.faulty import twice
from tests.graphs import Sketch, assert_same
from tests.networks import run_onnxruntime


def test_a_device_is_described_as_it_is_without_the_agent(remote):
    assert remote.info == device_with(remote.info.api).info


def test_calls_on_host_arrays_and_on_device_arrays(remote):
    x = np.random.default_rng(0).standard_normal((6, 40), np.float32)
    expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    np.testing.assert_allclose(ops.softmax(x, device=remote), expected, rtol=1e-5)
    there = remote.to_device(x)
    np.testing.assert_allclose(ops.softmax(there).get(), expected, rtol=1e-5)


def test_a_network_whose_layers_read_parts_of_a_buffer(remote):
    """A persistent kernel takes such a part's offset, but the memory of the whole."""
    net = Sketch(4, 16)
    whole = net.linear(net.x, 32)
    graph = net.model(net.linear(net.cut(whole, 1, 16, 32), 8))
    model = kernwright.load_onnx(graph, device=remote)
    assert any(view.start for view in model._loaded.plan.with_role("view"))
    assert_same(model.run(net.inputs), run_onnxruntime(graph, net.inputs))


@pytest.mark.parametrize("command", ["", [], [""], 3, ["a\0b"], "ssh 'board", [3]])
def test_what_is_no_command(command):
    with pytest.raises(kernwright.InvalidArgumentError, match="a command that starts the agent"):
        kernwright.connect(command)


def test_arrays_longer_than_one_message(remote, monkeypatch):
    monkeypatch.setattr("kernwright.backends.agent.memory._READ_BYTES", 1 << 20)
    x = np.random.default_rng(0).integers(0, 256, (5 << 20) + 3, np.uint8)
    np.testing.assert_array_equal(remote.to_device(x).get(), x)


def test_a_loop_on_device_arrays_waits_for_no_answer(remote):
    x = ops.softmax(remote.to_device(np.zeros((6, 40), np.float32)))
    trips = remote.connection.round_trips
    for _ in range(100):
        x = ops.softmax(x)
    np.testing.assert_allclose(x.get(), 1 / 40, rtol=1e-5)
    assert remote.connection.round_trips == trips + 1


def test_threads_share_a_device(remote, switch_often):
    def worst_error(seed):
        xs = np.random.default_rng(seed).standard_normal((10, 6, 40), np.float32)
        return max(abs(ops.softmax(x, device=remote) - np.exp(x) / np.exp(x).sum(-1, keepdims=True)).max() for x in xs)

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(worst_error, range(4))) < 1e-6


def test_a_kernel_that_does_not_build_leaves_the_device_usable(cpu):
    x, op = np.arange(8, dtype=np.float32), twice("syntax", "right")
    with pytest.raises(BuildError):
        op(x, device=cpu)
    kernel = kernwright.prepare(kernwright.describe(op, x), cpu, config={"fault": "right"})
    np.testing.assert_array_equal(kernel(x), 2 * x)


def test_a_crash_is_an_error_at_every_later_use(cpu):
    x = np.zeros(8, np.float32)
    for attempt in lambda: twice("crash")(x, device=cpu), lambda: cpu.to_device(x):
        with pytest.raises(kernwright.DeviceError, match="the agent ended"):
            attempt()


def test_an_agent_that_hangs_ends_with_its_link(cpu, cable):
    twice("hang")(cpu.to_device(np.zeros(8, np.float32)))
    cpu.connection.send(Command.FINISH)
    cpu.flush()
    assert processes_of(cable.program)
    cpu.close()
    assert not processes_of(cable.program)


def test_a_command_that_now_leads_to_another_device_is_refused(cpu):
    with pytest.raises(kernwright.DeviceError, match="led to another phone, and now leads to"):
        at_address(cpu.address._replace(identity="another phone"))


def test_the_agent_tells_a_person_how_to_start_it(agent):
    assert "adb shell -T" in call(agent, "--help", status=2).stderr
    assert call(agent, "--version").stdout == f"kernwright-agent, protocol {VERSION}\n"
