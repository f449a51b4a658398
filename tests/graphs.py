"""Small ONNX graphs, made node by node: by hand, or at random."""

import math
import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.networks import run_onnxruntime


class Symbol(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class Sketch:
    """An array or a list in a tensor's place is a constant, and a tuple is a random one of that shape."""

    def __init__(self, *shape, opset=20, seed=0):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self._nodes, self._weights, self.inputs = [], {}, {}
        self.x = self.input(self.rng.uniform(-2, 2, shape).astype("f4"))

    def input(self, array):
        name = f"x{len(self.inputs) or ''}"
        self.inputs[name] = array
        return Symbol(name, array.shape, array.dtype)

    def constant(self, data):
        if isinstance(data, tuple):
            data = self.rng.uniform(-1, 1, data)
        array = np.asarray(data)
        array, name = array.astype("f4") if array.dtype == np.float64 else array, f"w{len(self._weights)}"
        self._weights[name] = numpy_helper.from_array(array, name)
        return Symbol(name, array.shape, array.dtype)

    def nodes(self, op, count, *inputs, **attributes):
        given = [own if isinstance(own, Symbol) else self.constant(own) for own in inputs]
        names = [f"{op}{len(self._nodes)}_{at}" for at in range(count)]
        node = helper.make_node(op, [own.name for own in given], names, f"{op}{len(self._nodes)}", **attributes)
        types = {own.name: _info(own).type for own in given}
        data = {own.name: self._weights[own.name] for own in given if own.name in self._weights}
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op, self.opset), node, types, data)
        self._nodes.append(node)
        return [_symbol(name, found[name].tensor_type) for name in names]

    def __call__(self, op, *inputs, **attributes):
        return self.nodes(op, 1, *inputs, **attributes)[0]

    def conv(self, x, channels, size=1, group=1, **attributes):
        weights = (channels, x.shape[1] // group, size, size)
        return self("Conv", x, weights, (channels,), **{"pads": [size // 2] * 4, "group": group, **attributes})

    def norm(self, x):
        channels = x.shape[1:2]
        return self("BatchNormalization", x, channels, channels, channels, self.rng.uniform(0.5, 2, channels))

    def linear(self, x, size):
        weights = self.rng.standard_normal((x.shape[-1], size)) / math.sqrt(x.shape[-1])
        return self("Add", self("MatMul", x, weights), (size,))

    def cut(self, x, axis, start, stop, step=1):
        return self("Slice", x, [start], [stop], [axis], [step])

    def model(self, *outputs):
        inputs = [_info(Symbol(name, array.shape, array.dtype)) for name, array in self.inputs.items()]
        graph = helper.make_graph(self._nodes, "sketch", inputs, list(map(_info, outputs)), self._weights.values())
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def _info(symbol):
    return helper.make_tensor_value_info(symbol.name, helper.np_dtype_to_tensor_dtype(symbol.dtype), symbol.shape)


def _symbol(name, tensor):
    shape = tuple(axis.dim_value for axis in tensor.shape.dim)
    return Symbol(name, shape, np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)))


def assert_same(got, expected, tolerance=1e-5):
    """Within `tolerance` of each output's largest finite value. Integers are equal."""
    assert [(own.shape, own.dtype) for own in got] == [(own.shape, own.dtype) for own in expected]
    for one, other in zip(got, expected, strict=True):
        largest = np.abs(other[np.isfinite(other)]).max(initial=0) if other.dtype.kind == "f" else 0
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * float(largest))


def small_network():
    """A block with a residual, a concat, a slice, a mean and a product. It has two outputs."""
    net = Sketch(2, 3, 6, 6)
    stem = net("Clip", net.norm(net.conv(net.x, 8, 3)), 0.0, 6.0)
    block = net("Add", net.conv(stem, 8, 3, group=8), stem)
    both = net("Concat", block, net("Sigmoid", stem), axis=1)
    features = net("ReduceMean", net.cut(both, 1, 2, 14), [2, 3], keepdims=0)
    return net.model(net("Gemm", features, (5, 12), (5,), transB=1), features), net.inputs


def _moves(net, x, alike, choose):
    axis, (n, c, h, w) = choose(range(4)), x.shape
    extent = x.shape[axis]

    def indices(*shape):
        array = net.rng.integers(-extent, extent, shape)
        return net.input(array) if choose((True, False)) else array

    def rolled():
        return net("Concat", net.cut(x, axis, extent // 2, 99), net.cut(x, axis, 0, extent // 2), axis=axis)

    return [
        rolled,
        lambda: net("Concat", *(choose(alike) for _ in range(choose((1, 2, 3)))), axis=axis),
        lambda: net.cut(x, axis, *choose(((0, 99, 2), (-1, -99, -1), (extent // 2, 99, 1)))),
        lambda: net("Transpose", x, perm=choose(((0, 2, 3, 1), (0, 3, 1, 2), (1, 0, 3, 2), (0, 2, 1, 3)))),
        lambda: net("Reshape", x, list(choose(((n, c * h, w, 1), (n, c, 1, h * w), (1, n * c, h, w), (w, h, c, n))))),
        lambda: net("Expand", x, [3 if own == 1 else own for own in x.shape]),
        lambda: net("Tile", x, [2 if own == axis else 1 for own in range(4)]),
        lambda: net("Pad", x, [0, choose((0, 1)), 1, 0, 0, 0, 0, 1], mode=choose(("constant", "edge"))),
        lambda: net("Gather", x, indices(choose((1, 2, 5))), axis=axis),
        lambda: net("GatherElements", x, indices(*x.shape), axis=axis),
        lambda: net("Trilu", x, upper=choose((0, 1))),
    ]


def _arithmetic(net, x, alike, choose):
    _, c, _, w = x.shape
    other, far = choose([*alike, (c, 1, 1), (w,), ()]), choose((1e-6, 1e-3, 255.0, 1e4, 1e6))
    return [
        lambda: net(
            choose(("Relu", "Sigmoid", "Tanh", "Abs", "Neg", "Erf", "Gelu", "HardSwish", "Softsign", "Elu")), x
        ),
        lambda: net(choose(("Add", "Mul", "Sub", "Max", "Min")), *choose(((x, other), (other, x)))),
        lambda: net(choose(("Mul", "Div", "Add", "Sub")), x, far),
        lambda: net("Div", net("Sub", net("Add", x, far), far), 0.25),
        lambda: net("Mul", x, net("Sigmoid", x)),
        lambda: net("Sqrt", net("Abs", x)),
        lambda: net("Pow", x, 2.0),
        lambda: net("Where", net.input(net.rng.random(x.shape[choose(range(4)) :]) < 0.5), x, other),
        lambda: net("Where", net("Greater", x, 0.0), x, net("Mul", x, 0.1)),
    ]


def _layers(net, x, alike, choose):
    axes, (_, c, h, w) = choose(([3], [2, 3], [1], [0, 2], [1, 2, 3])), x.shape

    def attention():
        scores = net("Mul", net("MatMul", x, net("Transpose", choose(alike), perm=(0, 1, 3, 2))), 0.3)
        masked = net("Add", scores, np.triu(np.full((h, h), -1e9), 1)) if choose((True, False)) else scores
        return net("MatMul", net("Softmax", masked), choose(alike))

    return [
        attention,
        lambda: net.conv(x, choose((1, 2, c, 6)), choose((1, 3))),
        lambda: net.conv(x, c, 3, group=c),
        lambda: net.norm(x),
        lambda: net.linear(x, choose((2, w))),
        lambda: net("Add", net.linear(x, 4), net.linear(x, 4)),
        lambda: net(choose(("Softmax", "LogSoftmax")), x, axis=axes[0]),
        lambda: net(choose(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2")), x, axes),
        lambda: net("Sub", x, net("ReduceMean", x, axes)),
        lambda: net("LayerNormalization", x, (w,), (w,)),
        # Of one pixel, onnxruntime loses the bias to cancellation.
        lambda: net("InstanceNormalization", x, (c,), (c,)) if h * w > 1 else net.norm(x),
        lambda: net("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda: net("CumSum", x, axes[0]),
    ]


def random_graph(seed, steps=10):
    """A model and its inputs. Some of its constants, and so of its values, are far from 1."""
    choose, net = random.Random(seed).choice, Sketch(2, 6, 3, 4, seed=seed)
    values = [net.x]
    while len(values) <= steps:
        x = choose([own for own in values if math.prod(own.shape) < 2000][-3:])
        alike = [other for other in values if other.shape == x.shape]
        values.append(choose(choose((_moves, _arithmetic, _layers))(net, x, alike, choose))())
    return net.model(*dict.fromkeys((values[-1], values[-2], choose(values[1:])))), net.inputs


def assert_like_onnxruntime(outputs, model, inputs):
    """A random graph may cancel large numbers. Noise added to every node shows how that amplifies rounding."""
    expected = run_onnxruntime(model, inputs)
    for got, right, near in zip(outputs, expected, run_onnxruntime(_with_noise(model), inputs), strict=True):
        # onnxruntime's sigmoid is 0 where the right value is merely tiny.
        allowed = 2e-5 * np.abs(right).max() + 20 * np.abs(near - right).max() + 1e-12
        np.testing.assert_allclose(got, right, rtol=0, atol=allowed, strict=True)


def _with_noise(model):
    model, rng, nodes = onnx.shape_inference.infer_shapes(model), np.random.default_rng(0), []
    known = {
        own.name: _symbol(own.name, own.type.tensor_type) for own in (*model.graph.value_info, *model.graph.output)
    }
    for node in model.graph.node:
        name, shape, dtype = known[node.output[0]]
        nodes.append(node)
        if dtype.kind == "f":
            node.output[0], noise = f"{name} exactly", 1 + rng.uniform(-5e-7, 5e-7, shape)
            model.graph.initializer.append(numpy_helper.from_array(noise.astype(dtype), f"{name} noise"))
            nodes.append(helper.make_node("Mul", [node.output[0], f"{name} noise"], [name]))
    graph = helper.make_graph(nodes, "noisy", model.graph.input, model.graph.output, model.graph.initializer)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
