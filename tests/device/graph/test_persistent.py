from dataclasses import replace

import numpy as np
import pytest

import kernwright
from kernwright.algorithms.variants import Variants
from kernwright.codegen import persistent
from kernwright.core.device_info import Feature
from kernwright.core.errors import BuildError
from kernwright.graph.inspection import layer_results
from kernwright.graph.linking import persistent_plan
from kernwright.graph.network import Network
from kernwright.operators import ALL_OPERATORS
from kernwright.runtime.network_executor import NetworkExecutor
from kernwright.runtime.shared_weights import each_call
from kernwright.tuner.device_check import _cases
from kernwright.tuner.measure.checking import _as_persistent
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import in_new_process
from tests.graphs import Sketch, assert_same, small_network
from tests.networks import run_onnxruntime


@pytest.fixture
def cpu(device):
    if not device.info.has(Feature.PERSISTENT_KERNELS):
        pytest.skip("the device has no persistent kernels")
    return device


def names(plan):
    return [launch.name for launch in each_call(plan)]


def tower(blocks):
    """Each layer reads what other work-items wrote, so a phase that began too early would show."""
    net = Sketch(48, 48)
    x = net.x
    for _ in range(blocks):
        x = net("LayerNormalization", net("Add", net.linear(x, 48), net("Transpose", x)), np.ones(48))
    return net.model(x), net.inputs


def results(device, program, plan, inputs):
    """Those of one run after another, on the same executor."""
    executor = NetworkExecutor(device, plan, program.weights)
    for x in inputs:
        y = device.allocate(plan.with_role("output")[0].spec)
        executor.run([device.to_device(x), y])
        yield y.get()


def test_a_network_is_one_launch_and_its_layers_can_still_be_seen(cpu):
    graph, inputs = small_network()
    model = kernwright.load_onnx(graph, device=cpu, layout="NHWC")
    assert names(model._loaded.plan) == [persistent.NAME]
    assert_same(model.run(inputs), run_onnxruntime(graph, inputs))
    *_, (_, _, last) = layer_results(model, inputs)
    assert_same([last], run_onnxruntime(graph, inputs)[:1])


@pytest.mark.parametrize(("workers", "patience"), [(1, 4096), (2, 4096), (2, 0), (61, 4096)])
def test_any_number_of_workers_however_impatient_give_the_same_bits(cpu, monkeypatch, workers, patience):
    monkeypatch.setattr(persistent._Phase, "patience", lambda *_: patience)
    graph, inputs = tower(20)
    program = Network.read(graph).program(cpu.info)
    plan = persistent_plan(program, replace(cpu.info, compute_units=workers))
    assert set(names(plan)) == {persistent.NAME}
    xs = [inputs["x"], -inputs["x"]] * 100
    got = list(results(cpu, program, plan, xs))
    assert_same(got[:1], run_onnxruntime(graph, inputs), 1e-4)
    assert not np.array_equal(got[0], got[1])
    assert all(np.array_equal(own, got[at % 2]) for at, own in enumerate(got))


def test_like_blocks_share_a_kernel_within_the_limit_on_arguments(cpu):
    launches = each_call(persistent_plan(Network.read(tower(120)[0]).program(cpu.info), cpu.info))
    assert len(launches) > 7
    assert len({own.code for own in launches}) <= 4
    assert max(len(own.arguments) for own in launches) <= 128


def test_the_layers_run_one_by_one_if_the_driver_refuses_the_joined_kernel(cpu, monkeypatch):
    build = type(cpu).launchers

    def refusing(self, plan, binaries):
        if persistent.NAME in plan.sources:
            raise BuildError("no atomics here")
        return build(self, plan, binaries)

    monkeypatch.setattr(type(cpu), "launchers", refusing)
    graph, inputs = tower(2)
    model = kernwright.load_onnx(graph, device=cpu)
    assert persistent.NAME not in names(model._loaded.plan)
    assert_same(model.run(inputs), run_onnxruntime(graph, inputs))


def test_the_user_can_turn_them_off(cpu):
    code = "import kernwright; print(kernwright.get_device('cpu').info.features)"
    assert "persistent" not in in_new_process(code, KERNWRIGHT_DISABLE_FEATURES="persistent_kernels")


def fault_when_joined(device, job):
    verifier = Verifier(device, Fixture.of(job.problem))
    plan = _as_persistent(Variants(job.problem, device.info).plan(job.config), job)
    assert persistent.NAME in plan.sources
    return verifier.fault(*verifier.load(plan))


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        pytest.param("conv_block", "tiles", id="local arrays"),
        pytest.param("gru", "stepwise", id="a helper whose name is another's with a number"),
    ],
)
def test_kernels_that_are_awkward_to_join(cpu, name, algorithm):
    job = next(own for own in _cases(ALL_OPERATORS[name], cpu.info) if own.config["algorithm"] == algorithm)
    assert fault_when_joined(cpu, job) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_OPERATORS)
def test_every_algorithm_is_right_when_joined(cpu, name):
    faults = {str(job.config): fault_when_joined(cpu, job) for job in _cases(ALL_OPERATORS[name], cpu.info)}
    assert not any(faults.values()), faults


@pytest.mark.parametrize(
    ("size", "batch", "expected"), [(256, 1, "stepwise"), (64, 1, "sequence"), (256, 4, "sequence")]
)
def test_a_lone_large_recurrence_is_shared_between_the_cores(cpu, size, batch, expected):
    net = Sketch(5, batch, 8)
    graph = net.model(net("LSTM", net.x, (1, 4 * size, 8), (1, 4 * size, size), hidden_size=size))
    *_, layer = Network.read(graph).program(replace(cpu.info, compute_units=4)).layers
    assert layer.choice.config["algorithm"] == expected
