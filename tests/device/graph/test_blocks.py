"""Runs of convolutions as one kernel."""

import pytest

import kernwright
from kernwright.algorithms.variants import Variants
from kernwright.core.records import Record
from kernwright.graph.network import Network
from kernwright.graph.passes import blocks
from kernwright.store.database import Database
from tests.back_ends import device_with
from tests.examples import GPU
from tests.graphs import Sketch, assert_same
from tests.networks import run_onnxruntime


def three_blocks():
    """An inverted residual, a separable convolution, and a squeeze-and-excitation."""
    net = Sketch(2, 3, 9, 10)
    x = net.conv(net.x, 8, 3)
    y = net("Relu", net.conv(net("Clip", net.conv(x, 24), 0.0, 6.0), 24, 3, group=24))
    x = net("Add", x, net.conv(y, 8))
    x = net("HardSwish", net.conv(net.conv(x, 8, 5, group=8, strides=[2, 2]), 12))
    gate = net("Sigmoid", net.conv(net("GlobalAveragePool", x), 12))
    return net.model(net("GlobalAveragePool", net.conv(net("Mul", x, gate), 6))), net.inputs


@pytest.mark.parametrize(("api", "dtype"), [("opencl", None), ("gles", "f16"), ("vulkan", None)])
def test_fused_blocks_give_the_same_results(api, dtype, monkeypatch):
    monkeypatch.setattr(blocks, "is_likely_faster", lambda problem, device: True)
    source, inputs = three_blocks()
    model = kernwright.load_onnx(source, None, dtype, device_with(api), layout="NHWC")
    assert sum(layer.config_id.startswith("conv_block") for layer in model.layers) == 3
    assert_same(model.run(inputs), run_onnxruntime(source, inputs), 1e-2 if dtype else 1e-5)


def excited(size, projected):
    """An expansion, a filter and a squeeze-and-excitation, as in EfficientNet and MobileNetV3."""
    net = Sketch(2, 3, size, size)
    x = net("HardSwish", net.conv(net("Relu", net.conv(net.conv(net.x, 8, 3), 24)), 24, 3, group=24))
    gate = net("HardSigmoid", net.conv(net("Relu", net.conv(net("GlobalAveragePool", x), 6)), 24))
    return net.model(net("GlobalAveragePool", net.conv(net("Mul", gate, x), projected))), net.inputs


@pytest.mark.parametrize(
    ("api", "dtype", "size", "last_blocks"),
    [
        ("opencl", "f16", 7, ["m6_gated"]),
        pytest.param("vulkan", None, 18, ["m6", "o4_gated"], marks=pytest.mark.thorough),
    ],
)
def test_a_gate_goes_to_a_small_image_or_else_to_the_weights(api, dtype, size, last_blocks, monkeypatch):
    monkeypatch.setattr(blocks, "is_likely_faster", lambda problem, device: True)
    source, inputs = excited(size, 4)
    model = kernwright.load_onnx(source, None, dtype, device_with(api), layout="NHWC")
    fused = [
        layer.config_id[:-11] for layer in model.layers if layer.config_id.startswith(("conv_block", "excitation"))
    ]
    assert all(own.endswith(end) for own, end in zip(fused, ["m24_k3x3_s1", *last_blocks], strict=True))
    assert_same(model.run(inputs), run_onnxruntime(source, inputs), 1e-2 if dtype else 1e-5)


def record(step, seconds):
    variants = Variants(step.problem, GPU)
    plan = variants.plan(variants.default)
    entry = Record(step.problem.config_id, GPU.key, GPU.driver, variants.default, plan.hash, seconds, 1.0, 2)
    Database().add(step.problem, GPU, entry)


def test_the_records_choose_between_fused_and_separate():
    network = Network.read(three_blocks()[0], layout="NHWC")
    [schedule] = network.schedules.values()
    slow, quick, untimed = (step for step in blocks.steps_to_tune(schedule, GPU) if step not in schedule.steps)
    for step in schedule.steps:
        record(step, 1.0)
    record(slow, 3.1)
    record(quick, 1.9)
    running = [layer.step.problem for layer in network.program(GPU).layers]
    assert [step.problem in running for step in (slow, quick, untimed)] == [False, True, False]
    assert len(running) == len(schedule.steps) - 1


def test_a_result_that_is_read_elsewhere_is_not_fused_away():
    net = Sketch(1, 8, 6, 6)
    hidden = net.conv(net.conv(net.x, 8, 3), 8, 3, group=8)
    [schedule] = Network.read(net.model(net.conv(hidden, 4), hidden), layout="NHWC").schedules.values()
    assert blocks.steps_to_tune(schedule, GPU) == list(schedule.steps)
