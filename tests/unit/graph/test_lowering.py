import random
from dataclasses import replace

import numpy as np
import pytest

from kernwright import UnsupportedError
from kernwright.algorithms.variants import Variants
from kernwright.core.problem import OUTPUT
from kernwright.graph.network import Network
from kernwright.graph.passes.memory import shared_memory
from tests.examples import CPU, GPU
from tests.graphs import Sketch, assert_same, evaluate, sample_input, small_network

LAYOUTS = ("NCHW", "NHWC")


def simulate(schedule, x):
    """Runs each step's reference on host memory that is shared out as the device's would be."""
    sizes, blocks = shared_memory([[place.storage for place in step.places.values()] for step in schedule.steps])
    pool = [np.full(size, 0xFF, "u1") for size in sizes]
    outputs = [np.full(storage.spec.shape, np.nan, storage.spec.dtype) for storage in schedule.outputs]
    memory = {storage: pool[block] for storage, block in blocks.items()}
    memory.update(zip((*schedule.inputs, *schedule.outputs), (x, *outputs), strict=True))

    def view(place, spec):
        strides = [stride * spec.itemsize for stride in spec.strides]
        assert place.start % spec.alignment == 0
        return np.ndarray(spec.shape, spec.dtype, memory.get(place.storage, place.storage.data), place.start, strides)

    for step in schedule.steps:
        given = {name: view(step.places[name], spec) for name, spec in step.problem.inputs.items()}
        out = view(step.places[OUTPUT], step.problem.output)
        assert not any(np.shares_memory(out, array) for array in given.values())
        out[...] = step.problem.op.reference(step.problem, given)
    return outputs


def kernels(graph, layout):
    schedule, x = Network(graph, layout=layout).schedules[layout], sample_input(graph)
    assert_same(simulate(schedule, x), evaluate(graph, x))
    return [step.problem.op.name for step in schedule.steps]


def shuffled(net, x):
    n, c, h, w = x.shape
    return net.reshape(net.call("transpose", net.reshape(x, n, 2, c // 2, h, w), axes=(0, 2, 1, 3, 4)), n, c, h, w)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_concats_slices_and_reshapes_need_no_kernel(layout):
    assert kernels(small_network(), layout) == ["conv2d", "conv2d", "elementwise", "reduce_mean", "gemm"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("growth", [1, 4])
def test_a_dense_block_copies_nothing(layout, growth):
    net = Sketch(2, 3, 4, 4)
    features = [net.conv(net.x, growth), net.conv(net.x, growth)]
    for _ in range(4):
        features.append(net.conv(net.concat(*features), growth))
    assert "transpose" not in kernels(net.graph(net.call("reduce_mean", net.concat(*features), axes=(2, 3))), layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_channel_shuffle_is_one_copy(layout):
    net = Sketch(2, 3, 4, 4)
    y = net.call("reduce_mean", net.conv(shuffled(net, net.conv(net.x, 8)), 8), axes=(2, 3))
    assert kernels(net.graph(y), layout).count("transpose") == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_output_may_be_an_input_a_constant_or_another_output(layout):
    net = Sketch(1, 6, 2, 3)
    y = net.conv(net.x, 5)
    assert kernels(net.graph(y, net.x, net.constant([1, 2]), y, net.reshape(y, -1)), layout).count("conv2d") == 1


def random_step(net, x, others, choose):
    axis, (n, c, h, w) = choose(range(4)), x.shape
    alike = [other for other in others if other.shape == x.shape]
    return choose(
        [
            lambda: net.conv(x, choose((1, 2, c)), choose((1, 3))),
            lambda: net.norm(x),
            lambda: net.act(x, choose(("relu", "sigmoid"))),
            lambda: net.map(choose(("add", "mul")), x, choose([*alike, (c, 1, 1), (w,), ()])),
            lambda: net.concat(*(choose(alike) for _ in range(choose((1, 2, 3)))), axis=axis),
            lambda: net.cut(x, axis, *choose(((0, 9, 2), (-1, -99, -1), (x.shape[axis] // 2, 99, 1)))),
            lambda: net.call("transpose", x, axes=choose(((0, 2, 3, 1), (0, 3, 1, 2), (1, 0, 3, 2)))),
            lambda: net.reshape(x, *choose(((n, c * h, w, 1), (n, c, 1, h * w), (1, n * c, h, w), (w, h, c, n)))),
            lambda: net.call("softmax", x, axis=axis - 4),
            lambda: net.call("reduce_mean", x, axes=(axis,)),
            lambda: net.call("pad", x, before=(0, choose((0, 1)), 1, 0), after=(0, 0, 0, 1)),
            lambda: net.call("gemm", x, (w, 2)),
        ]
    )()


@pytest.mark.parametrize("seed", range(100))
def test_random_graphs_keep_their_results(seed):
    choose, net = random.Random(seed).choice, Sketch(2, 6, 3, 2)
    values = [net.x]
    for _ in range(10):
        values.append(random_step(net, choose(values[-3:]), values, choose))
    graph = net.graph(values[-1], values[-2], choose(values))
    for layout in LAYOUTS:
        assert kernels(graph, layout)


def chain(length):
    net = Sketch(1, 8, 16, 16)
    y = net.x
    for _ in range(length):
        y = net.call("lrn", y)
    return Network(net.graph(y), layout="NCHW")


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
    net.x = replace(net.x, name="*/ hostile")
    graph = net.graph(net.map("exp", net.x))
    graph = replace(graph, nodes=(replace(graph.nodes[0], name="hostile"),))
    assert "hostile" not in repr(Network(graph).program(CPU).plan)


def test_rendered_plans_come_from_the_cache_unless_it_is_damaged(home, monkeypatch):
    network = Network(small_network())
    first = network.program(CPU).plan
    with monkeypatch.context() as patch:
        patch.setattr(Variants, "plan", None)
        assert network.program(CPU).plan == first
    for file in (home / "cache").glob("*.bin"):
        file.write_bytes(file.read_bytes()[:-1])
    assert network.program(CPU).plan == first
