"""Small hand-made graphs, and what they compute by NumPy alone."""

import numpy as np

from kernwright.core.tensor import TensorSpec
from kernwright.graph.ir import Graph, Node, Value
from kernwright.operators import REGISTRY


class Sketch:
    """Builds a graph call by call. A tuple in a tensor's place is a random constant of that shape."""

    def __init__(self, *shape):
        self.rng, self.nodes = np.random.default_rng(0), []
        self.x = Value("x", shape, np.dtype("f4"))

    def constant(self, data):
        data = np.asarray(data, "f4")
        return Value("constant", data.shape, data.dtype, data)

    def _add(self, op, inputs, shape, params, dtype="f4"):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(Node(name, op, inputs, Value(name, tuple(shape), np.dtype(dtype)), params))
        return self.nodes[-1].output

    def call(self, op, *tensors, **params):
        given = (self.constant(self.rng.uniform(-1, 1, own)) if isinstance(own, tuple) else own for own in tensors)
        inputs = {name: value for name, value in zip(REGISTRY[op].tensors, given, strict=False) if value}
        output = _problem(op, inputs, params).output
        return self._add(op, inputs, output.shape, params, output.dtype)

    def conv(self, x, channels, size=1, **params):
        weights = (channels, x.shape[1] // params.get("groups", 1), size, size)
        return self.call("conv2d", x, weights, (channels,), **{"padding": size // 2, **params})

    def norm(self, x):
        channels = x.shape[1:2]
        return self.call(
            "batch_norm", x, channels, self.constant(self.rng.uniform(0.5, 2, channels)), channels, channels
        )

    def map(self, function, *tensors, **params):
        return self.call("elementwise", *tensors, function=function, **params)

    def act(self, x, activation, **params):
        return self.map("identity", x, activation=activation, **params)

    def reshape(self, x, *shape):
        return self._add("reshape", {"x": x}, np.empty(x.shape).reshape(shape).shape, {})

    def concat(self, *parts, axis=1):
        shape = np.concatenate([np.empty(part.shape) for part in parts], axis).shape
        return self._add("concat", {f"x{at}": part for at, part in enumerate(parts)}, shape, {"axis": axis})

    def cut(self, x, axis, *bounds):
        parts = [bounds if own == axis else (0, extent, 1) for own, extent in enumerate(x.shape)]
        return self.call("slice", x, **dict(zip(("starts", "stops", "steps"), zip(*parts, strict=True), strict=True)))

    def graph(self, *outputs):
        return Graph((self.x,), {f"y{at}": value for at, value in enumerate(outputs)}, tuple(self.nodes))


def _problem(op, inputs, params):
    return REGISTRY[op].problem(**{name: TensorSpec(own.shape, own.dtype) for name, own in inputs.items()}, **params)


def sample_input(graph, seed=1):
    return np.random.default_rng(seed).uniform(-2, 2, graph.inputs[0].shape).astype("f4")


def evaluate(graph, x):
    values = {graph.inputs[0]: x}
    for node in graph.nodes:
        given = {name: values.get(value, value.data) for name, value in node.inputs.items()}
        if node.op == "reshape":
            result = given["x"].reshape(node.output.shape)
        elif node.op == "concat":
            result = np.concatenate(list(given.values()), node.params["axis"])
        else:
            result = REGISTRY[node.op].reference(_problem(node.op, node.inputs, node.params), given)
        values[node.output] = np.asarray(result, node.output.dtype)
    return [values.get(value, value.data) for value in graph.outputs.values()]


def assert_same(got, expected, tolerance=1e-5):
    assert [(own.shape, own.dtype) for own in got] == [(own.shape, own.dtype) for own in expected]
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max(initial=0))


def small_network():
    """A block with a residual, a concat, a slice, a mean and a product. It has two outputs."""
    net = Sketch(2, 3, 6, 6)
    stem = net.act(net.norm(net.conv(net.x, 8, 3)), "relu6")
    block = net.map("add", net.conv(stem, 8, 3, groups=8), stem)
    both = net.concat(block, net.act(stem, "sigmoid"))
    features = net.call("reduce_mean", net.cut(both, 1, 2, 14, 1), axes=(2, 3), keepdims=False)
    return net.graph(net.call("gemm", features, (5, 12), (5,), trans_b=True), features)
