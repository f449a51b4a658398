from dataclasses import replace

import pytest

from kernwright import UnsupportedError
from kernwright.algorithms.variants import Variants
from kernwright.graph.network import Network
from tests.examples import CPU, GPU
from tests.graphs import Sketch, assert_same, small_network
from tests.networks import interpret, kernels_of, run_onnxruntime

LAYOUTS = ("NCHW", "NHWC")


def kernels(model, inputs, layout):
    assert_same(interpret(model, inputs, layout), run_onnxruntime(model, inputs))
    return kernels_of(model, inputs, layout)


def of(net, *outputs):
    return net.model(*outputs), net.inputs


def shuffled(net, x):
    n, c, h, w = x.shape
    return net("Reshape", net("Transpose", net("Reshape", x, [n, 2, c // 2, h, w]), perm=(0, 2, 1, 3, 4)), [n, c, h, w])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_concats_slices_and_reshapes_need_no_kernel(layout):
    assert kernels(*small_network(), layout) == ["conv2d", "conv2d", "elementwise", "reduce_mean", "gemm"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("growth", [1, 4])
def test_a_dense_block_copies_nothing(layout, growth):
    net = Sketch(2, 3, 4, 4)
    features = [net.conv(net.x, growth), net.conv(net.x, growth)]
    for _ in range(4):
        features.append(net.conv(net("Concat", *features, axis=1), growth))
    assert "transpose" not in kernels(*of(net, net("GlobalAveragePool", net("Concat", *features, axis=1))), layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_channel_shuffle_is_at_most_one_copy(layout):
    net = Sketch(2, 3, 4, 4)
    y = net("GlobalAveragePool", net.conv(shuffled(net, net.conv(net.x, 8)), 8))
    assert kernels(*of(net, y), layout).count("transpose") <= 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_output_may_be_an_input_a_constant_or_another_output(layout):
    net = Sketch(1, 6, 2, 3)
    y = net.conv(net.x, 5)
    assert kernels(*of(net, y, net.x, net.constant([1, 2]), y, net("Reshape", y, [-1])), layout).count("conv2d") == 1


def test_the_halves_of_a_split_are_joined_without_a_copy():
    net = Sketch(2, 3, 4, 4)
    first, second = net.nodes("Split", 2, net.conv(net.x, 8), axis=1, num_outputs=2)
    y = net.conv(net("Concat", first, second, net.conv(second, 4), axis=1), 2)
    assert kernels(*of(net, y), "NCHW") == ["conv2d"] * 3


def test_rolls_along_two_axes_are_one_gather():
    net = Sketch(1, 8, 8, 6)
    y = net.x
    for axis in (1, 2):
        y = net("Concat", net.cut(y, axis, 3, 8), net.cut(y, axis, 0, 3), axis=axis)
    assert kernels(*of(net, y), "NCHW") == ["gather"]


def chain(length):
    net = Sketch(1, 8, 16, 16)
    y = net.x
    for _ in range(length):
        y = net("LRN", y, size=5)
    return Network.read(net.model(y), layout="NCHW")


def test_a_chain_needs_two_buffers_and_one_program():
    plan = chain(9).program(GPU).plan
    assert len(plan.with_role("scratch")) == 2
    assert len(plan.launches) == 9
    assert len({launch.source for launch in plan.launches}) == 1


@pytest.mark.parametrize("limit", [{"memory": 30_000}, {"max_buffer": 8000}])
def test_a_model_too_large_is_refused(limit):
    with pytest.raises(UnsupportedError, match="the model is too large"):
        chain(3).program(replace(GPU, **limit))


def test_names_from_the_model_stay_out_of_the_plan():
    net = Sketch(4)
    model = net.model(net("Add", net("Exp", net.x), (4,)))
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = graph.node[0].name = "*/ hostile"
    graph.initializer[0].name = graph.node[1].input[1] = "hostile"
    assert "hostile" not in repr(Network.read(model).program(CPU).plan)


def test_rendered_plans_come_from_the_cache_unless_it_is_damaged(home, monkeypatch):
    network = Network.read(small_network()[0])
    first = network.program(CPU).plan
    with monkeypatch.context() as patch:
        patch.setattr(Variants, "plan", None)
        assert network.program(CPU).plan == first
    for file in (home / "cache").glob("*.bin"):
        file.write_bytes(file.read_bytes()[:-1])
    assert network.program(CPU).plan == first
