"""Well-known networks as ONNX models with seeded random weights, for benchmarks that must download nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kernwright.bench.model_builder import Features, ModelBuilder
from kernwright.core.errors import invalid
from kernwright.core.tensor import TensorSpec

__all__ = ["ARCHITECTURES", "CHAINS", "ModelBuilder", "build", "chain"]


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


def _resnet50(net: ModelBuilder) -> Features:
    x = net.node("Relu", net.norm(net.conv(net.input, 64, 7, 2), 1))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for narrow, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 1 if block or narrow == 64 else 2
            y = net.node("Relu", net.norm(net.conv(x, narrow)))
            y = net.node("Relu", net.norm(net.conv(y, narrow, 3, stride)))
            y = net.norm(net.conv(y, 4 * narrow), 0.3)
            shortcut = x if block else net.norm(net.conv(x, 4 * narrow, 1, stride), 1)
            x = net.node("Relu", net.node("Add", y, shortcut.name))
    return net.classify(x)


def _efficientnet_b0(net: ModelBuilder) -> Features:
    def silu(x: Features) -> Features:
        return net.node("Mul", x, net.node("Sigmoid", x).name)

    def block(x: Features, expansion: int, kernel: int, channels: int, stride: int) -> Features:
        y = silu(net.norm(net.conv(x, x.channels * expansion))) if expansion > 1 else x
        y = silu(net.norm(net.conv(y, y.channels, kernel, stride, y.channels)))
        squeezed = silu(net.conv(net.node("GlobalAveragePool", y), x.channels // 4, bias=True))
        y = net.conv(net.node("Mul", y, net.node("Sigmoid", net.conv(squeezed, y.channels, bias=True)).name), channels)
        # The gate halves the signal, and a SiLU of small values does too. The gain keeps it alive to the end.
        return net.norm(y, 2.2) if stride > 1 or channels != x.channels else net.node("Add", x, net.norm(y, 0.5).name)

    # The expansion, the kernel, the channels, the number of blocks, and the stride of the first.
    stages = [(1, 3, 16, 1, 1), (6, 3, 24, 2, 2), (6, 5, 40, 2, 2), (6, 3, 80, 3, 2), (6, 5, 112, 3, 1)]
    x = silu(net.norm(net.conv(net.input, 32, 3, 2)))
    for expansion, kernel, channels, blocks, stride in [*stages, (6, 5, 192, 4, 2), (6, 3, 320, 1, 1)]:
        for step in [stride] + [1] * (blocks - 1):
            x = block(x, expansion, kernel, channels, step)
    return net.classify(silu(net.norm(net.conv(x, 4 * x.channels))))


def _convnext_t(net: ModelBuilder) -> Features:
    def by_pixel(x: Features, layers: Callable[[Features], Features]) -> Features:
        return net.node("Transpose", layers(net.node("Transpose", x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])

    def mixed(x: Features) -> Features:
        return net.node("Mul", net.mlp(net.layer_norm(x)), net.normal([x.channels], 0.5))

    x = by_pixel(net.patches(net.input, 96, 4), net.layer_norm)
    for channels, blocks in (96, 3), (192, 3), (384, 9), (768, 3):
        x = x if channels == x.channels else net.patches(by_pixel(x, net.layer_norm), channels, 2)
        for _ in range(blocks):
            x = net.node("Add", x, by_pixel(net.conv(x, channels, 7, groups=channels, bias=True), mixed).name)
    return net.linear(net.layer_norm(net.node("Flatten", net.node("GlobalAveragePool", x))), 1000)


def _vit_b16(net: ModelBuilder) -> Features:
    x = net.node("Reshape", net.patches(net.input, 768, 16), net.constant([net.batch, 768, -1], np.int64))
    first = Features(net.normal((net.batch, 1, 768), 1), 768)
    x = net.node("Concat", first, net.node("Transpose", x, perm=[0, 2, 1]).name, axis=1)
    x = net.node("Add", x, net.normal(((net.size // 16) ** 2 + 1, 768), 0.5))
    for _ in range(12):
        x = net.node("Add", x, net.attention(net.layer_norm(x), 12).name)
        x = net.node("Add", x, net.mlp(net.layer_norm(x)).name)
    return net.linear(net.node("Gather", net.layer_norm(x), net.constant(0, np.int64), axis=1), 1000)


def _bert(layers: int, channels: int, net: ModelBuilder) -> Features:
    x = net.layer_norm(net.node("Add", net.tokens(30522, channels), net.normal((net.size, channels), 0.5)))
    for _ in range(layers):
        x = net.layer_norm(net.node("Add", x, net.attention(x, 12).name))
        x = net.layer_norm(net.node("Add", x, net.mlp(x).name))
    return x


ARCHITECTURES: dict[str, Callable[[ModelBuilder], Features]] = {
    "mobilenet_v2": _mobilenet_v2,
    "resnet18": _resnet18,
    "resnet50": _resnet50,
    "efficientnet_b0": _efficientnet_b0,
    "convnext_t": _convnext_t,
    "vit_b16": _vit_b16,
    "bert_base": partial(_bert, 12, 768),
    "minilm_l6": partial(_bert, 6, 384),
}


def build(name: str, batch: int = 1, size: int = 224) -> Any:
    """An onnx.ModelProto from "input" to "output". `size` is the side of an image, or the number of tokens."""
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
