import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernwright
from kernwright import InvalidArgumentError
from kernwright.graph import building, tuning
from kernwright.graph.inspection import layer_results
from kernwright.graph.model import Model
from kernwright.graph.network import Network
from kernwright.store.binaries import BinaryCache
from kernwright.tuner.budget import Budget
from tests.back_ends import device_with
from tests.graphs import Sketch, assert_same, evaluate, sample_input, small_network

GRAPH = small_network()


@pytest.fixture(scope="module")
def model(_probed, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNWRIGHT_HOME", str(tmp_path_factory.mktemp("model")))
        return Model(Network(GRAPH, layout="NHWC"), _probed[0])


def expected(seed=1):
    return evaluate(GRAPH, sample_input(GRAPH, seed))


def fetched(outputs):
    return [output.get() for output in outputs]


def test_numpy_in_gives_numpy_out(model):
    assert_same(model.run({"x": np.asfortranarray(sample_input(GRAPH))}), expected())


def test_a_later_run_leaves_earlier_results_alone(model):
    runs = [model.run({"x": model.device.to_device(sample_input(GRAPH, seed))}) for seed in range(3)]
    for seed, outputs in enumerate(runs):
        assert_same(fetched(outputs), expected(seed))


@pytest.mark.parametrize(("api", "layout", "dtype"), [("opencl", "NCHW", "f16"), ("gles", "NHWC", "f16")])
def test_other_layouts_types_and_back_ends(device, api, layout, dtype):
    other = Model(Network(GRAPH, dtype, layout), device_with(api))
    assert_same(other.run({"x": sample_input(GRAPH)}), expected(), 1e-2)


def test_an_input_may_be_a_view(model, opencl):
    x = sample_input(GRAPH)
    twice, shifted = opencl.to_device(np.concatenate([0 * x, x])), opencl.to_device(np.append(x[0, 0, 0, 0], x))
    assert_same(fetched(model.run({"x": twice[2:]})), expected())
    assert_same(fetched(model.run({"x": shifted[1:].reshape(x.shape)})), expected())


def test_views_of_the_inputs_and_outputs_follow_each_run(device):
    net = Sketch(2, 8)
    graph = net.graph(net.concat(net.act(net.cut(net.x, 1, 4, 8, 1), "relu"), net.cut(net.x, 1, 3, 0, -1)))
    swapper = Model(Network(graph), device)
    for x in (sample_input(graph, seed) for seed in range(2)):
        assert_same(swapper.run({"x": x}), evaluate(graph, x))


@pytest.mark.parametrize("in_order", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_arrays_on_the_callers_queue_stay_there(model, opencl, in_order):
    import pyopencl as cl
    import pyopencl.array

    properties = 0 if in_order else cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    queue = cl.CommandQueue(cl.Context([opencl.queue.device]), properties=properties)
    outputs = model.run({"x": pyopencl.array.to_device(queue, sample_input(GRAPH))})
    assert [output.queue for output in outputs] == [queue, queue]
    assert_same(fetched(outputs), expected())


def test_threads_get_their_own_results(model, switch_often):
    inputs, wanted = [sample_input(GRAPH, seed) for seed in range(4)], [expected(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for at, outputs in enumerate(threads.map(lambda at: model.run({"x": inputs[at % 4]}), range(400))):
            assert_same(outputs, wanted[at % 4])


def test_runs_do_not_grow_memory(model):
    inputs = {"x": model.device.to_device(sample_input(GRAPH))}
    tracemalloc.start()
    try:
        for _ in range(2000):
            model.run(inputs)
        model.device.finish()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 20_000
    finally:
        tracemalloc.stop()


def test_packed_weights_free_their_originals(model):
    program, executor = model._loaded
    packed = {argument.buffer for launch in program.plan.launches if launch.once for argument in launch.arguments}
    assert packed & program.weights.keys()
    assert not packed & program.weights.keys() & executor.own.keys()


def test_each_layers_result_can_be_read(model):
    results = [result for _, result in layer_results(model, {"x": sample_input(GRAPH)})]
    assert [result.shape for result in results] == [(2, 8, 6, 6)] * 3 + [(2, 12, 1, 1), (2, 5)]
    assert_same([results[-1], results[-2].reshape(2, 12)], expected())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"y": sample_input(GRAPH)}, r"named \['y'\]; expected \['x'\]"),
        ({"x": sample_input(GRAPH), "y": 1}, "named"),
        (sample_input(GRAPH), "a dict with the keys"),
        ({"x": sample_input(GRAPH)[:1]}, r"shape of the input 'x' is \(1, 3, 6, 6\); expected \(2, 3, 6, 6\)"),
        ({"x": sample_input(GRAPH).astype("f8")}, "dtype of the input 'x' is 'float64'; expected float32"),
        ({"x": "text"}, "an array of numbers"),
    ],
)
def test_wrong_inputs_are_named(model, inputs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        model.run(inputs)


def test_tuning_picks_a_layout_that_later_loads_keep(device):
    net = Sketch(1, 4, 8, 8)
    graph = net.graph(net.call("reduce_mean", net.call("lrn", net.call("lrn", net.x)), axes=(2, 3)))
    tuned = Model(Network(graph), device)
    results = tuned.tune(trials=1)
    later = Model(Network(graph), device)
    assert later.layout == tuned.layout
    for own in (tuned, later):
        layers = own._loaded.program.layers
        assert {layer.choice.origin for layer in layers} == {"tuned"}
        assert {layer.step.problem.config_id for layer in layers} == {result.config_id for result in results}
        assert_same(own.run({"x": sample_input(graph)}), evaluate(graph, sample_input(graph)))
    with pytest.raises(InvalidArgumentError, match="seconds"):
        tuned.tune(seconds=-1)


def test_autotune_covers_a_load(device):
    net = Sketch(16)
    with kernwright.autotune(trials=1):
        loaded = Model(Network(net.graph(net.map("exp", net.x))), device)
    assert [layer.choice.origin for layer in loaded._loaded.program.layers] == ["tuned"]


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(device, shape):
    net = Sketch(*shape)
    graph = net.graph(net.map("neg", net.x), net.x)
    x = np.full(shape, 2, "f4")
    assert_same(Model(Network(graph), device).run({"x": x}), [-x, x])


@pytest.mark.parametrize("quick", ["NCHW", "NHWC"])
def test_the_layout_that_runs_faster_is_tuned_unless_time_is_short(device, monkeypatch, quick):
    net = Sketch(1, 4, 8, 8)
    network = Network(net.graph(net.call("lrn", net.x)))
    monkeypatch.setattr(tuning, "_seconds", lambda loaded, *_: 1.0 if loaded.program.layout == quick else 1.1)
    assert tuning.faster_layout(network, device, Budget()).layout == quick
    assert tuning.faster_layout(network, device, Budget(seconds=0.1)).layout == network.program(device.info).layout


def test_workers_fill_the_cache(opencl, home, monkeypatch):
    monkeypatch.setattr(building, "_KERNELS_PER_WORKER", 1)
    monkeypatch.setattr("kernwright.tuner.measure.runner.usual_width", lambda info: 2)
    plans = [layer.choice.plan for layer in Network(GRAPH).program(opencl.info).layers[-3:-1]]
    cache = BinaryCache(home / "cache")
    building.build_missing(plans, opencl, cache)
    assert all(cache.get(opencl.binary_key(launch)) for plan in plans for launch in plan.launches)


def test_load_onnx_is_exported():
    assert kernwright.load_onnx.__module__ == "kernwright.graph.model"
    assert not hasattr(kernwright, "load_other")
