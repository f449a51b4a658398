"""The benchmark suites. They are samples: nothing else in the package knows these shapes."""

import math
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from kernwright.api.describing import describe
from kernwright.bench.quantized import integers, narrow
from kernwright.core.errors import KernwrightError
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.constant import constant

Shape = tuple[int, int, int, int]

# Input channels, output channels, input size, kernel, stride and groups of each distinct convolution.
_RESNET18 = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    *((wide // 2, wide, size, kernel, 2, 1) for wide, size in ((128, 56), (256, 28), (512, 14)) for kernel in (3, 1)),
    *((wide, wide, size, 3, 1, 1) for wide, size in ((128, 28), (256, 14), (512, 7))),
]
# MobileNetV2's stages: expansion, output channels, blocks, stride.
_MOBILENET_V2 = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _image(shape: Shape, layout: str, dtype: str, small: bool) -> TensorSpec:
    n, c, h, w = shape
    n = max(n // 16, 1) if small else n
    return TensorSpec((n, c, h, w) if layout == "NCHW" else (n, h, w, c), dtype)


def _depthwise(x: TensorSpec, layout: str, kernel: int = 3, dilation: int = 1, **more: Any) -> Problem:
    channels = x.shape[layout.index("C")]
    weights = TensorSpec((channels, 1, kernel, kernel) if layout == "NCHW" else (1, kernel, kernel, channels), x.dtype)
    return describe(
        "depthwise_conv2d", x, weights, padding=kernel // 2 * dilation, dilation=dilation, layout=layout, **more
    )


def _batch_norm(x: TensorSpec, layout: str, activation: Any) -> Problem:
    parameters = [TensorSpec(x.shape[layout.index("C")], x.dtype)] * 4
    return describe("batch_norm", x, *parameters, activation=activation, layout=layout)


def memory(small: bool) -> Iterator[Problem]:
    """The memory-bound operators."""
    for dtype in ("f32", "f16"):
        for layout in ("NCHW", "NHWC"):
            planes = (((64, 32, 112, 112), 1), ((64, 96, 112, 112), 2), ((256, 576, 14, 14), 1), ((1024, 960, 7, 7), 1))
            for shape, stride in planes:
                yield _depthwise(_image(shape, layout, dtype, small), layout, stride=stride)
            for shape in ((128, 96, 55, 55), (64, 192, 56, 56)):
                yield describe("lrn", _image(shape, layout, dtype, small), size=5, layout=layout)
            for shape in ((64, 64, 152, 152), (1024, 64, 26, 26)):
                yield describe("reorg", _image(shape, layout, dtype, small), stride=2, layout=layout)
            x = _image((32, 384, 65, 65), layout, dtype, small)
            yield describe("space_to_batch", x, block=2, padding=(2, 3, 2, 3), layout=layout)
            yield _batch_norm(_image((16, 32, 416, 416), layout, dtype, small), layout, "relu")
    for dtype in ("f32", "f16", "u8"):
        for side in (8192, 8191):
            yield describe("interleave4x4", TensorSpec([side // 4 if small else side] * 2, dtype))


def unseen(small: bool) -> Iterator[Problem]:
    """Layers of other networks: Xception, EfficientNet, AlexNet, YOLOv2 and DeepLab. No winner is shipped for them."""
    yield _depthwise(_image((128, 728, 19, 19), "NCHW", "f32", small), "NCHW")
    yield _depthwise(_image((256, 240, 28, 28), "NHWC", "f32", small), "NHWC", kernel=5)
    yield describe("lrn", _image((256, 256, 27, 27), "NHWC", "f16", small), size=5, layout="NHWC")
    yield _batch_norm(_image((256, 1024, 13, 13), "NCHW", "f16", small), "NCHW", ("leaky_relu", 0.1))
    x = _image((256, 576, 17, 17), "NCHW", "f32", small)
    yield describe("batch_to_space", x, block=2, crop=(0, 1, 0, 1))


def awkward(small: bool) -> Iterator[Problem]:
    """Memory-bound operators where arithmetic or alignment gets in the way."""
    quantized: dict[str, Any] = {"input_quant": (0.02, 128), "weight_quant": (0.01, 120), "output_quant": (0.05, 100)}
    for layout in ("NCHW", "NHWC"):
        yield _depthwise(_image((256, 144, 56, 56), layout, "u8", small), layout, **quantized)
        yield _depthwise(_image((64, 576, 33, 33), layout, "f32", small), layout, dilation=2)
        yield _depthwise(_image((256, 240, 27, 27), layout, "f16", small), layout, kernel=5, stride=2)
        yield describe("lrn", _image((128, 96, 55, 55), layout, "f32", small), size=3, kind="in_map_2d", layout=layout)
    yield _depthwise(_image((256, 58, 56, 56), "NHWC", "f16", small), "NHWC")
    yield _batch_norm(_image((256, 255, 26, 26), "NHWC", "f16", small), "NHWC", None)
    yield describe("transpose1xw", TensorSpec([2047 if small else 8191] * 2, "f16"))


def norms(small: bool) -> Iterator[Problem]:
    """Layer, RMS and group norms of about 100 MB, as transformers and diffusion models have them."""
    for dtype in ("f32", "f16"):
        for name, length in (("layer_norm", 768), ("layer_norm", 4096), ("rms_norm", 1152), ("rms_norm", 8192)):
            x = _filled((length,), dtype, small)
            yield describe(name, x, *[TensorSpec(length, dtype)] * (2 if name == "layer_norm" else 1))
        for image, activation, layout in (
            ((640, 32, 32), "silu", "NCHW"),
            ((256, 56, 56), None, "NCHW"),
            ((320, 64, 64), "silu", "NCHW"),
            ((128, 256, 256), "silu", "NCHW"),
            ((32, 32, 512), None, "NHWC"),
            ((64, 64, 320), "silu", "NHWC"),
        ):
            x, scale = _filled(image, dtype, small), TensorSpec(image[layout.index("C") - 1], dtype)
            yield describe("group_norm", x, scale, scale, groups=32, activation=activation, layout=layout)


def chains(small: bool) -> Iterator[Problem]:
    """Ten elementwise ONNX nodes on 100 MB, as the layers that the planner makes of them."""
    if find_spec("onnx") is None:
        raise KernwrightError("this suite needs the onnx package: pip install 'kernwright[onnx]'")
    from kernwright.bench.architectures import CHAINS, chain
    from kernwright.graph.network import Network

    for dtype in ("f32", "f16"):
        for name in CHAINS:
            [schedule] = Network.read(chain(name, _filled((1024,), dtype, small))).schedules.values()
            yield from (step.problem for step in schedule.steps)


def _filled(shape: tuple[int, ...], dtype: str, small: bool) -> TensorSpec:
    """A batch of this shape that takes at least 100 MB, or a sixteenth of that."""
    return TensorSpec((math.ceil((1e8 / 16 if small else 1e8) / TensorSpec(shape, dtype).nbytes), *shape), dtype)


def attention(small: bool) -> Iterator[Problem]:
    """Those of ViT-B, BERT with padded texts, a long text, Whisper's encoder, and a Llama's prompt and decoding."""
    for dtype in ("f32", "f16"):
        for batch, heads, kv_heads, queries, keys, depth, hides in (
            (32, 12, 12, 197, 197, 64, ""),
            (16, 12, 12, 512, 512, 64, "mask"),
            (8, 16, 16, 1024, 1024, 64, ""),
            (4, 6, 6, 1500, 1500, 64, ""),
            (1, 32, 8, 2048, 2048, 128, "causal"),
            (8, 32, 8, 1, 4096, 128, ""),
        ):
            n = max(batch // 16, 1) if small else batch
            q, k = TensorSpec((n, heads, queries, depth), dtype), TensorSpec((n, kv_heads, keys, depth), dtype)
            mask = TensorSpec((n, 1, 1, keys), dtype) if hides == "mask" else None
            yield describe("attention", q, k, k, mask, causal=hides == "causal")


def gemm(small: bool) -> Iterator[Problem]:
    """Square, ragged and skinny products."""
    large = [] if small else [(4096, 4096, 4096)]
    skinny = [(802816, 96, 16), (12544, 96, 576), (64, 1000, 1280), (1, 4096, 9216)]
    for dtype in ("f32", "f16"):
        for m, n, k in [(1024, 1024, 1024), *large, (3001, 2999, 3003), *skinny]:
            yield describe("gemm", TensorSpec((m, k), dtype), TensorSpec((k, n), dtype))


def conv(small: bool) -> Iterator[Problem]:
    """The distinct convolutions of ResNet-18 and MobileNetV2, with bias, activation and constant weights."""
    layers = {**dict.fromkeys(_RESNET18, "relu"), **dict.fromkeys(_mobilenet_v2(), "relu6")}
    for (inputs, outputs, size, kernel, stride, groups), activation in layers.items():
        x = TensorSpec((1 if small else 64, inputs, size, size))
        weights, bias = constant(TensorSpec((outputs, inputs // groups, kernel, kernel))), TensorSpec(outputs)
        yield describe(
            "conv2d", x, weights, bias, stride=stride, padding=kernel // 2, groups=groups, activation=activation
        )


def _mobilenet_v2() -> Iterator[tuple[int, int, int, int, int, int]]:
    yield 3, 32, 224, 3, 2, 1
    channels, size = 32, 112
    for expansion, outputs, blocks, first_stride in _MOBILENET_V2:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = channels * expansion
            if expansion > 1:
                yield channels, wide, size, 1, 1, 1
            yield wide, wide, size, 3, stride, wide
            size //= stride
            yield wide, outputs, size, 1, 1, 1
            channels = outputs
    yield channels, 1280, size, 1, 1, 1


#: Each takes whether to scale down for a CPU.
SUITES: dict[str, Callable[[bool], Iterator[Problem]]] = {
    suite.__name__: suite for suite in (memory, unseen, awkward, norms, chains, gemm, conv, attention, integers, narrow)
}
