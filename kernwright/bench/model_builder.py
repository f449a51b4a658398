"""Builds ONNX models with seeded random weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Features(NamedTuple):
    name: str
    channels: int


class ModelBuilder:
    """Collects the nodes and weights of a model whose input is a batch of images, or of token ids."""

    def __init__(self, batch: int, size: int) -> None:
        self.input, self.size, self.opset = Features("input", 3), size, 17
        self._shape: tuple[int, ...] = (batch, 3, size, size)
        self._type = onnx.TensorProto.FLOAT
        self._rng = np.random.default_rng(0)
        self._nodes: list[Any] = []
        self._weights: list[Any] = []

    @property
    def batch(self) -> int:
        return self._shape[0]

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

    def patches(self, x: Features, channels: int, size: int) -> Features:
        """A convolution whose windows do not overlap."""
        weights = self.normal((channels, x.channels, size, size), (x.channels * size * size) ** -0.5)
        window = {"kernel_shape": [size] * 2, "strides": [size] * 2, "pads": [0] * 4, "group": 1}
        return self.node("Conv", x, weights, self.normal([channels], 0.1), channels=channels, **window)

    def tokens(self, vocabulary: int, channels: int) -> Features:
        """Makes the input a batch of `size` ids, and looks them up."""
        self._shape, self._type = self._shape[:3:2], onnx.TensorProto.INT64
        return self.node("Gather", Features(self.normal((vocabulary, channels), 1), channels), self.input.name)

    def linear(self, x: Features, channels: int, gain: float = 1) -> Features:
        y = self.node("MatMul", x, self.normal((x.channels, channels), gain * x.channels**-0.5), channels=channels)
        return self.node("Add", y, self.normal([channels], 0.1))

    def layer_norm(self, x: Features) -> Features:
        scale = self.constant(self._rng.uniform(0.8, 1.2, x.channels))
        return self.node("LayerNormalization", x, scale, self.normal([x.channels], 0.1), epsilon=1e-6)

    def mlp(self, x: Features) -> Features:
        self.opset = 23
        return self.linear(self.node("Gelu", self.linear(x, 4 * x.channels)), x.channels, 0.5)

    def attention(self, x: Features, heads: int) -> Features:
        self.opset = 23
        q, k, v = (self.linear(x, x.channels) for _ in "qkv")
        y = self.node("Attention", q, k.name, v.name, q_num_heads=heads, kv_num_heads=heads)
        return self.linear(y, x.channels, 0.5)

    def classify(self, x: Features, classes: int = 1000) -> Features:
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        weights = self.normal((classes, x.channels), x.channels**-0.5), self.normal([classes], 0.1)
        return self.node("Gemm", x, *weights, channels=classes, transB=1)

    def model(self, y: Features) -> Any:
        """The onnx.ModelProto, with `y`, which must be the last node's result, named "output"."""
        self._nodes[-1].output[0] = "output"
        given = helper.make_tensor_value_info(self.input.name, self._type, self._shape)
        result = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self._nodes, y.name, [given], [result], self._weights)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8 if self.opset == 17 else 10
        )
        return onnx.shape_inference.infer_shapes(model)
