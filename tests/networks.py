"""Networks with random weights, and two ways to run one without a device."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from kernwright.bench.architectures import ARCHITECTURES, ModelBuilder, build
from kernwright.graph.network import Network, Options
from kernwright.graph.onnx_import import OnnxSource
from kernwright.graph.passes.memory import shared_memory

#: The architectures that the onnx wheel holds.
LIGHT = (
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
)


def _squeeze_excite(net, x, hidden, activate, gate):
    y = activate(net.conv(net.node("GlobalAveragePool", x), hidden, bias=True))
    return net.node("Mul", x, gate(net.conv(y, x.channels, bias=True)).name)


def _inverted_residual(net, x, hidden, channels, kernel, stride, activate, excite, gain=1.3):
    y = activate(net.norm(net.conv(x, hidden))) if hidden != x.channels else x
    y = activate(net.norm(net.conv(y, hidden, kernel, stride, hidden)))
    y = net.conv(excite(y), channels)
    if stride > 1 or channels != x.channels:
        return net.norm(y, gain)
    return net.node("Add", x, net.norm(y, 0.5).name)


def mobilenet_v3(net):
    """The large one."""
    relu, hardswish = partial(net.node, "Relu"), partial(net.node, "HardSwish")
    gate = partial(net.node, "HardSigmoid", alpha=1 / 6)
    # The kernel, the hidden and output channels, the stride, and the channels of squeeze-and-excite.
    table = [
        *[(3, 16, 16, 1, 0), (3, 64, 24, 2, 0), (3, 72, 24, 1, 0), (5, 72, 40, 2, 24), (5, 120, 40, 1, 32)],
        *[(5, 120, 40, 1, 32), (3, 240, 80, 2, 0), (3, 200, 80, 1, 0), (3, 184, 80, 1, 0), (3, 184, 80, 1, 0)],
        *[(3, 480, 112, 1, 120), (3, 672, 112, 1, 168), (5, 672, 160, 2, 168), *[(5, 960, 160, 1, 240)] * 2],
    ]
    x = hardswish(net.norm(net.conv(net.input, 16, 3, 2)))
    for index, (kernel, hidden, channels, stride, squeezed) in enumerate(table):
        excite = partial(_squeeze_excite, net, hidden=squeezed, activate=relu, gate=gate) if squeezed else lambda y: y
        x = _inverted_residual(net, x, hidden, channels, kernel, stride, relu if index < 6 else hardswish, excite)
    x = net.node("GlobalAveragePool", hardswish(net.norm(net.conv(x, 6 * x.channels))))
    return net.node("Flatten", net.conv(hardswish(net.conv(x, 1280, bias=True)), 1000, bias=True))


def _darknet_reorg(net, x, size):
    """By Reshape and Transpose, as converters from Darknet spell it."""
    x = net.node("Reshape", x, net.constant([0, x.channels // 4, size, 2, size, 2], np.int64))
    x = net.node("Transpose", x, perm=[0, 3, 5, 1, 2, 4])
    return net.node("Reshape", x, net.constant([0, -1, size // 2, size // 2], np.int64), channels=4 * x.channels)


def yolov2(net, size):
    def units(x, *layers):
        for channels, kernel in layers:
            x = net.node("LeakyRelu", net.norm(net.conv(x, channels, kernel)), alpha=0.1)
        return x

    x = units(net.input, (32, 3))
    for channels, bottlenecks in (64, 0), (128, 1), (256, 1), (512, 2), (1024, 2):
        fine, x = x, net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        x = units(x, (channels, 3), *[(channels // 2, 1), (channels, 3)] * bottlenecks)
    x = units(x, (1024, 3), (1024, 3))
    x = net.node("Concat", _darknet_reorg(net, units(fine, (64, 1)), size // 16), x.name, channels=1280, axis=1)
    return net.conv(units(x, (1024, 3)), 425, bias=True)


def tiny_mobile(net):
    """A residual block with squeeze-and-excite, and a classifier."""
    hardswish, relu = partial(net.node, "HardSwish"), partial(net.node, "Relu")
    excite = partial(_squeeze_excite, net, hidden=4, activate=relu, gate=partial(net.node, "HardSigmoid"))
    x = hardswish(net.norm(net.conv(net.input, 8, 3, 2)))
    return net.classify(_inverted_residual(net, x, 16, 8, 3, 1, hardswish, excite), 10)


def tiny_detector(net, size):
    """Two branches, one through a reorg, that are joined and enlarged."""
    x = net.node("LRN", net.node("LeakyRelu", net.norm(net.conv(net.input, 8, 3)), alpha=0.1), size=3, alpha=0.5)
    pooled = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    x = net.node("Concat", _darknet_reorg(net, x, size), pooled.name, channels=40, axis=1)
    return net.node("Resize", net.conv(x, 5, bias=True), "", net.constant([1, 1, 2, 2]), mode="linear")


def light(name):
    """The wheel's weights are all one number, and a Softmax of large logits is one-hot: either hides wrong kernels."""
    model = onnx.load(Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = {node.output[0]: tuple(stored[node.input[0]]) for node in graph.node if node.op_type == "ConstantOfShape"}
    shapes = {**fills, **{name: array.shape for name, array in stored.items() if array.dtype == np.float32}}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    if nodes[-1].op_type == "Softmax":
        graph.output[0].name = nodes.pop().input[0]
    for weights, shape in shapes.items():
        stored[weights] = _random_weights(rng, shape, *_use_of(weights, nodes))
    used = {name for node in nodes for name in node.input}
    inputs = [entry for entry in graph.input if entry.name not in stored]
    initializers = [numpy_helper.from_array(array, name) for name, array in stored.items() if name in used]
    graph = helper.make_graph(nodes, name, inputs, graph.output, initializers)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)


def _use_of(name, nodes):
    """The operator that reads a tensor, and as which input."""
    node = next((node for node in nodes if name in node.input), None)
    if node is None:
        return "", 0
    if node.op_type in ("Unsqueeze", "Reshape"):
        return _use_of(node.output[0], nodes)
    return node.op_type, list(node.input).index(name)


def _random_weights(rng, shape, op, position):
    if op == "Mul" or (op == "BatchNormalization" and position in (1, 4)):
        return rng.uniform(0.6, 1.1, shape).astype(np.float32)
    fan_in = math.prod(shape[1:] if op == "Conv" else shape[-1:])
    deviation = math.sqrt(2 / fan_in) if op in ("Conv", "Gemm") and position == 1 else 0.1
    return deviation * rng.standard_normal(shape, np.float32)


_BUILDERS = {
    "mobilenet_v3": lambda net, size: mobilenet_v3(net),
    "yolov2": yolov2,
    "tiny_mobile": lambda net, size: tiny_mobile(net),
    "tiny_detector": tiny_detector,
}
TINY = ("tiny_mobile", "tiny_detector")
FULL = tuple(dict.fromkeys((*LIGHT, *ARCHITECTURES, "mobilenet_v3", "yolov2")))


def network(name, batch=1, size=None):
    """One of FULL or TINY, as an onnx.ModelProto. Those of LIGHT come in one batch and size only."""
    if name in LIGHT:
        return light(name)
    size = size or (416 if name == "yolov2" else 16 if name in TINY else 224)
    if name in ARCHITECTURES:
        return build(name, batch, size)
    net = ModelBuilder(batch, size)
    return net.model(_BUILDERS[name](net, size))


def small_model(text, opset=17, **weights):
    """A model from a graph in ONNX's text syntax, such as "(float[2] x) => (y) { y = Relu(x) }"."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> small {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def sample_input(value, rng):
    numbers = rng.standard_normal(value.shape) if value.dtype.kind == "f" else rng.integers(0, 1000, value.shape)
    return numbers.astype(value.dtype)


def random_inputs(graph):
    rng = np.random.default_rng(1)
    return {value.name: sample_input(value, rng) for value in graph.inputs}


def run_onnxruntime(model, inputs):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, inputs)


def simulate(schedule, inputs):
    """Runs each step's NumPy reference, on host memory that is shared out as the device's would be."""
    sizes, blocks = shared_memory([[place.storage for place in step.places.values()] for step in schedule.steps])
    pool = [np.full(size, 0xFF, "u1") for size in sizes]
    outputs = [
        np.full(own.spec.nbytes, 0xFF, "u1").view(own.spec.dtype).reshape(own.spec.shape) for own in schedule.outputs
    ]
    memory = {storage: pool[block] for storage, block in blocks.items()}
    memory.update(
        zip((*schedule.inputs, *schedule.outputs), (*(np.array(x, order="C") for x in inputs), *outputs), strict=True)
    )

    def view(place, spec):
        strides = [stride * spec.itemsize for stride in spec.strides]
        assert place.start % spec.alignment == 0
        return np.ndarray(spec.shape, spec.dtype, memory.get(place.storage, place.storage.data), place.start, strides)

    for step in schedule.steps:
        problem = step.problem
        given = {name: view(step.places[name], spec) for name, spec in problem.inputs.items()}
        with np.errstate(all="ignore"):
            for (name, spec), result in zip(
                problem.outputs.items(), problem.op.references(problem, given), strict=True
            ):
                out = view(step.places[name], spec)
                assert not any(np.shares_memory(out, array) for array in given.values())
                out[...] = result
    return outputs


def planned(model, inputs, **options):
    source = OnnxSource(model)
    graph = source.graph(
        {name: x.shape for name, x in inputs.items()}, {name: inputs[name] for name in source.settings}
    )
    return source, Network(graph, Options.checked(**options))


def interpret(model, inputs, layout="nchw", **options):
    """Plans a model, given as to `load_onnx`, and simulates the plan."""
    source, network = planned(model, inputs, layout=layout, **options)
    [schedule] = network.schedules.values()
    made = dict(zip(network.graph.outputs, simulate(schedule, map(inputs.get, source.inputs)), strict=True))
    for name, (axis, count) in network.graph.lengths.items():
        made[name] = made[name].take(range(made[count].item()), axis)
    return [made[name] for name in source.outputs]


def kernels_of(model, inputs, layout="nchw", **options):
    """The operator of each layer."""
    [schedule] = planned(model, inputs, layout=layout, **options)[1].schedules.values()
    return [step.problem.op.name for step in schedule.steps]


def assert_agree(outputs, expected, tolerance=1e-4):
    """Within `tolerance` of each expected output's range."""
    for got, right in zip(outputs, expected, strict=True):
        assert (got.shape, got.dtype) == (right.shape, right.dtype)
        got, right = got.astype(np.float64), right.astype(np.float64)
        assert np.abs(got - right).max() <= tolerance * (np.ptp(right) or np.abs(right).max())
