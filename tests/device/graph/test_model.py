import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernwright
from kernwright import InvalidArgumentError
from kernwright.graph import compiling
from kernwright.graph.inspection import layer_results
from kernwright.graph.network import Network
from kernwright.store.binaries import BinaryCache
from tests.back_ends import device_with
from tests.faulty import eventually, workers_in
from tests.graphs import Sketch, assert_same, small_network
from tests.networks import run_onnxruntime

MODEL = small_network()[0]


def sample_input(seed=1, shape=(2, 3, 6, 6)):
    return np.random.default_rng(seed).uniform(-2, 2, shape).astype("f4")


@pytest.fixture(scope="module")
def model(_probed, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNWRIGHT_HOME", str(tmp_path_factory.mktemp("model")))
        return kernwright.load_onnx(MODEL, device=_probed[0], layout="NHWC")


def expected(seed=1):
    return run_onnxruntime(MODEL, {"x": sample_input(seed)})


def fetched(outputs):
    return [output.get() for output in outputs]


def test_numpy_in_gives_numpy_out(model):
    assert_same(model.run({"x": np.asfortranarray(sample_input())}), expected())


def test_a_later_run_leaves_earlier_results_alone(model):
    runs = [model.run({"x": model.device.to_device(sample_input(seed))}) for seed in range(3)]
    for seed, outputs in enumerate(runs):
        assert_same(fetched(outputs), expected(seed))


@pytest.mark.parametrize(("api", "layout", "dtype"), [("opencl", "NCHW", "f16"), ("gles", "NHWC", "f16")])
def test_other_layouts_types_and_back_ends(device, api, layout, dtype):
    other = kernwright.load_onnx(MODEL, None, dtype, device_with(api), layout=layout)
    assert_same(other.run({"x": sample_input()}), expected(), 1e-2)


def test_an_input_may_be_a_view(model, opencl):
    x = sample_input()
    twice, shifted = opencl.to_device(np.concatenate([0 * x, x])), opencl.to_device(np.append(x[0, 0, 0, 0], x))
    assert_same(fetched(model.run({"x": twice[2:]})), expected())
    assert_same(fetched(model.run({"x": shifted[1:].reshape(x.shape)})), expected())


def test_views_of_the_inputs_and_outputs_follow_each_run(device):
    net = Sketch(2, 8)
    graph = net.model(net("Concat", net("Relu", net.cut(net.x, 1, 4, 8)), net.cut(net.x, 1, 3, 0, -1), axis=1))
    swapper = kernwright.load_onnx(graph, device=device)
    for x in (sample_input(seed, (2, 8)) for seed in range(2)):
        assert_same(swapper.run({"x": x}), run_onnxruntime(graph, {"x": x}))


@pytest.mark.parametrize("in_order", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_arrays_on_the_callers_queue_stay_there(model, opencl, in_order):
    import pyopencl as cl
    import pyopencl.array

    properties = 0 if in_order else cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    queue = cl.CommandQueue(cl.Context([opencl.queue.device]), properties=properties)
    outputs = model.run({"x": pyopencl.array.to_device(queue, sample_input())})
    assert [output.queue for output in outputs] == [queue, queue]
    assert_same(fetched(outputs), expected())


def test_a_context_that_the_caller_drops_is_released(opencl):
    import pyopencl as cl
    import pyopencl.array

    net, x = Sketch(1), np.ones((2, 2), "f4")
    net.inputs.clear()
    model, constant = kernwright.load_onnx(net.model(net("Relu", net.input(x)))), kernwright.constant(x)
    context = cl.Context([opencl.queue.device])
    on_queue = pyopencl.array.to_device(cl.CommandQueue(context), x)
    assert model.run(dict.fromkeys(net.inputs, on_queue))[0].get().sum() == 4
    assert kernwright.ops.gemm(on_queue, constant).get().sum() == 8
    del on_queue
    gc.collect()
    assert context.reference_count == 1


def test_threads_get_their_own_results(model, switch_often):
    inputs, wanted = [sample_input(seed) for seed in range(4)], [expected(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for at, outputs in enumerate(threads.map(lambda at: model.run({"x": inputs[at % 4]}), range(400))):
            assert_same(outputs, wanted[at % 4])


def test_runs_do_not_grow_memory(model):
    inputs = {"x": model.device.to_device(sample_input())}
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
    program, _, executor = model._loaded
    packed = {argument.buffer for launch in program.plan.launches if launch.once for argument in launch.arguments}
    assert packed & program.weights.keys()
    assert not packed & program.weights.keys() & executor.own.keys()


def test_each_layers_result_can_be_read(model):
    results = [result for _, _, result in layer_results(model, {"x": sample_input()})]
    assert [result.shape for result in results] == [(2, 8, 6, 6)] * 3 + [(2, 12, 1, 1), (2, 5)]
    assert_same([results[-1], results[-2].reshape(2, 12)], expected())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"y": sample_input()}, r"named \['y'\]; expected \['x'\]"),
        ({"x": sample_input(), "y": 1}, "named"),
        (sample_input(), "a dict with the keys"),
        ({"x": sample_input()[:1]}, r"shape of the input 'x' is \(1, 3, 6, 6\); expected \(2, 3, 6, 6\)"),
        ({"x": sample_input().astype("f8")}, "dtype of the input 'x' is 'float64'; expected float32"),
        ({"x": "text"}, "an array of numbers"),
    ],
)
def test_wrong_inputs_are_named(model, inputs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        model.run(inputs)


def test_autotune_covers_a_load(device):
    net = Sketch(16)
    with kernwright.autotune(trials=1):
        loaded = kernwright.load_onnx(net.model(net("Exp", net.x)), device=device)
    assert [layer.origin for layer in loaded.layers] == ["tuned"]


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(device, shape):
    net = Sketch(*shape)
    graph = net.model(net("Neg", net.x), net.x)
    x = np.full(shape, 2, "f4")
    assert_same(kernwright.load_onnx(graph, device=device).run({"x": x}), [-x, x])


def test_workers_fill_the_cache(opencl, home, monkeypatch):
    monkeypatch.setattr(compiling, "usual_width", lambda *_: 2)
    plans = [layer.choice.plan for layer in Network.read(MODEL).program(opencl.info).layers[-3:-1]]
    cache = BinaryCache(home / "cache")
    with compiling.Compiler(opencl, layers=100) as compiler:
        for plan in plans:
            compiler.add(plan)
        eventually(lambda: opencl.is_warm(plans[0].launches[-1], cache))  # This process has not joined in yet.
        assert compiler.finish()
    assert not workers_in(home)
    assert all(opencl.is_warm(launch, cache) for plan in plans for launch in plan.launches)


def test_load_onnx_is_exported():
    assert kernwright.load_onnx.__module__ == "kernwright.graph.model"
    assert not hasattr(kernwright, "load_other")


@pytest.mark.parametrize("api", ["opencl", "gles", "vulkan"])
def test_a_difference_is_taken_before_it_is_scaled(api):
    net = Sketch(64)
    net.inputs["x"] += 101325
    model = net.model(net("Div", net("Sub", net.x, 101325.0), 0.7))
    assert_same(
        kernwright.load_onnx(model, device=device_with(api)).run(net.inputs), run_onnxruntime(model, net.inputs)
    )
