"""The quantized benchmarks: 8-bit and 4-bit layers, and networks as onnxruntime's quantizer writes them."""

import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from kernwright.api.describing import describe
from kernwright.core.errors import KernwrightError
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.constant import constant


def _requantization(channels: int, depth: int) -> dict[str, Any]:
    """As in a network that is quantized per channel: signed weights with no zero point."""
    scales = np.linspace(0.5, 1.5, channels) / (128 * depth**0.5)
    return {"input_quant": (0.02, 120), "weight_quant": (scales, 0), "output_quant": (0.03, 100), "rounding": "onnx"}


def integers(small: bool) -> Iterator[Problem]:
    """Square products to int32, and the convolutions of ResNet-50's four stages."""
    for side in (1024,) if small else (1024, 4096):
        yield describe("gemm", *[TensorSpec((side, side), "s8")] * 2, trans_b=True)
    for few, size in (64, 56), (128, 28), (256, 14), (512, 7):
        for inputs, outputs, kernel in (4 * few, few, 1), (few, few, 3), (few, 4 * few, 1):
            x = TensorSpec((1 if small else 64, size, size, inputs), "u8")
            weights, bias = constant(TensorSpec((outputs, kernel, kernel, inputs), "s8")), TensorSpec(outputs, "s32")
            quants = _requantization(outputs, kernel**2 * inputs)
            yield describe("conv2d", x, weights, bias, padding=kernel // 2, layout="NHWC", **quants)


def narrow(small: bool) -> Iterator[Problem]:
    """8-bit depthwise convolutions, and the products of a language model's decoding with 4-bit weights."""
    for batch, channels, size, stride in (256, 144, 56, 1), (128, 96, 112, 2), (1024, 576, 14, 1):
        x = TensorSpec((batch // 64 if small else batch, size, size, channels), "u8")
        weights, bias = constant(TensorSpec((channels, 3, 3, 1), "s8")), TensorSpec(channels, "s32")
        window = {"stride": stride, "padding": 1, "groups": channels, "layout": "NHWC"}
        yield describe("conv2d", x, weights, bias, **window, **_requantization(channels, 9))
    for n, k in [(4096, 4096)] if small else [(28672, 8192), (8192, 28672), (4096, 4096)]:
        for block in (32, 128):
            packed, scales = TensorSpec((n, k // block, block // 2), "u8"), TensorSpec((n, k // block), "f16")
            yield describe("gemm_nbits", TensorSpec((1, k), "f16"), packed, scales, block=block)


def int8_network(architecture: str, batch: int, size: int) -> bytes:
    """An image network in QDQ form, with uint8 activations and int8 weights that have a scale for each channel.

    The weights use 7 bits. That changes no kernel's time, and without VNNI onnxruntime's own sums saturate on 8.
    """
    if find_spec("onnxruntime") is None:
        raise KernwrightError("quantizing a network needs onnxruntime: pip install onnxruntime")
    import onnxruntime
    from onnxruntime import quantization

    from kernwright.bench.architectures import build

    batches = iter([{"input": np.random.default_rng(1).standard_normal((batch, 3, size, size), np.float32)}])

    class Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Any:
            return next(batches, None)

    with tempfile.TemporaryDirectory() as folder:
        floats, folded, integers = (Path(folder) / f"{name}.onnx" for name in ("floats", "folded", "integers"))
        floats.write_bytes(build(architecture, batch, size).SerializeToString())
        options = onnxruntime.SessionOptions()  # It folds the batch norms into the weights.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
        onnxruntime.InferenceSession(floats, options, ["CPUExecutionProvider"])
        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
        quantization.quantize_static(folded, integers, Calibration(), per_channel=True, reduce_range=True, **types)
        return integers.read_bytes()
