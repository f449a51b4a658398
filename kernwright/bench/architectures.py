"""Well-known networks as ONNX models with seeded random weights, for benchmarks that must download nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kernwright.core.errors import invalid
from kernwright.core.tensor import TensorSpec


class Features(NamedTuple):
    name: str
    channels: int


class ModelBuilder:
    """Collects the nodes and weights of a model whose input is a batch of images."""

    def __init__(self, batch: int, size: int) -> None:
        self.input = Features("input", 3)
        self._shape = (batch, 3, size, size)
        self._rng = np.random.default_rng(0)
        self._nodes: list[Any] = []
        self._weights: list[Any] = []

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(values, dtype), f"w{len(self._weights)}"))
        return str(self._weights[-1].name)

    def normal(self, shape: Sequence[int], deviation: float) -> str:
        return self.constant(deviation * self._rng.standard_normal(shape, np.float32))

    def node(self, op: str, x: Features, *others: str, channels: int | None = None, **attributes: Any) -> Features:
        name = f"{op.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, [x.name, *others], [name], name, **attributes))
        return Features(name, channels or x.channels)

    def conv(
        self, x: Features, channels: int, kernel: int = 1, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Features:
        """Keeps the mean square of its input."""
        shape = (channels, x.channels // groups, kernel, kernel)
        weights = [self.normal(shape, math.prod(shape[1:]) ** -0.5), *([self.normal([channels], 0.1)] if bias else [])]
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        return self.node("Conv", x, *weights, channels=channels, group=groups, **window)

    def norm(self, x: Features, gain: float = 1.4) -> Features:
        """The usual gain makes up for the half that a ReLU drops."""
        gamma, var = (self.constant(scale * self._rng.uniform(0.8, 1.2, x.channels)) for scale in (gain, 1))
        beta, mean = (self.normal([x.channels], 0.1) for _ in range(2))
        return self.node("BatchNormalization", x, gamma, beta, mean, var)

    def classify(self, x: Features, classes: int = 1000) -> Features:
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        weights = self.normal((classes, x.channels), x.channels**-0.5), self.normal([classes], 0.1)
        return self.node("Gemm", x, *weights, channels=classes, transB=1)

    def model(self, y: Features) -> Any:
        """The onnx.ModelProto, with `y`, which must be the last node's result, named "output"."""
        self._nodes[-1].output[0] = "output"
        given = helper.make_tensor_value_info(self.input.name, onnx.TensorProto.FLOAT, self._shape)
        result = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self._nodes, y.name, [given], [result], self._weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return onnx.shape_inference.infer_shapes(model)


def _mobilenet_v2(net: ModelBuilder) -> Features:
    bounds = net.constant(0), net.constant(6)

    def unit(x: Features, channels: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> Features:
        return net.node("Clip", net.norm(net.conv(x, channels, kernel, stride, groups)), *bounds)

    x = unit(net.input, 32, 3, 2)
    # The expansion, the channels, the number of blocks, and the stride of the first.
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, channels, blocks, stride in stages:
        for block in range(blocks):
            y = unit(x, x.channels * expansion) if expansion > 1 else x
            y = unit(y, y.channels, 3, 1 if block else stride, y.channels)
            y = net.norm(net.conv(y, channels), 0.5 if block else 0.9)
            x = net.node("Add", x, y.name) if block else y
    return net.classify(unit(x, 1280))


def _resnet18(net: ModelBuilder) -> Features:
    x = net.node("Relu", net.norm(net.conv(net.input, 64, 7, 2), 1))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // x.channels
        y = net.node("Relu", net.norm(net.conv(x, channels, 3, stride)))
        y = net.norm(net.conv(y, channels, 3), 0.5)
        shortcut = net.norm(net.conv(x, channels, 1, stride), 1) if stride > 1 else x
        x = net.node("Relu", net.node("Add", y, shortcut.name))
    return net.classify(x)


ARCHITECTURES: dict[str, Callable[[ModelBuilder], Features]] = {"mobilenet_v2": _mobilenet_v2, "resnet18": _resnet18}


def build(name: str, batch: int = 1, size: int = 224) -> Any:
    """An onnx.ModelProto from "input", of shape (batch, 3, size, size), to "output", of shape (batch, 1000)."""
    if name not in ARCHITECTURES:
        raise invalid("the architecture", name, f"one of {', '.join(ARCHITECTURES)}")
    net = ModelBuilder(batch, size)
    return net.model(ARCHITECTURES[name](net))


#: Each node takes the one before it. `x` is the input, `row` has a value for each column, and `k` is a number.
CHAINS = {
    "plain": "Mul:k Add:row Relu Sub:x Abs Mul:row Neg Max:x Add:k Mul:x",
    "costly": "Mul:k Add:row Tanh Mul:x Sigmoid Add:k Sqrt Sub:x Exp Div:k",
}


def chain(name: str, spec: TensorSpec) -> onnx.ModelProto:
    weights = {"k": np.array(0.75), "row": np.random.default_rng(0).uniform(-1, 1, spec.shape[-1])}
    nodes, last = [], "x"
    for position, step in enumerate(CHAINS[name].split()):
        op, *others = step.split(":")
        nodes.append(helper.make_node(op, [last, *others], [last := f"y{position}"]))
    kind = helper.np_dtype_to_tensor_dtype(spec.dtype)
    x, y = ([helper.make_tensor_value_info(own, kind, spec.shape)] for own in ("x", last))
    stored = [numpy_helper.from_array(array.astype(spec.dtype), own) for own, array in weights.items()]
    return helper.make_model(helper.make_graph(nodes, name, x, y, stored), opset_imports=[helper.make_opsetid("", 17)])
