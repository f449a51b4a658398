"""8-bit arithmetic as TensorFlow Lite's reference kernels define it."""

import math
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import DType, HostArray
from kernwright.core.epilogue import Activation, Requantization
from kernwright.core.errors import invalid
from kernwright.operators.common.arguments import plain, real


class Quantization(NamedTuple):
    #: As float32 holds them. One, or one for each output channel.
    scales: tuple[float, ...]
    zero_point: int


def parse_quantization(argument: str, value: Any, dtype: DType, channels: int = 1) -> Quantization:
    value = plain(value)
    if not isinstance(value, tuple) or len(value) != 2:
        raise invalid(argument, value, f"(scale, zero_point), since the tensors are {dtype.name}")
    scales, zero_points = (part if isinstance(part, tuple) else (part,) for part in value)
    if len(scales) not in (1, channels):
        per_channel = f", or one for each of the {channels} output channels" * (channels != 1)
        raise invalid(f"the scale of {argument}", scales, f"one number{per_channel}")
    scales = tuple(float(np.float32(real(f"the scale of {argument}", scale))) for scale in scales)
    if min(scales, default=1) <= 0:
        raise invalid(f"the scale of {argument}", value[0], "a positive number")
    limits = np.iinfo(dtype)
    if len(set(zero_points)) != 1 or zero_points[0] not in range(limits.min, limits.max + 1):
        raise invalid(f"the zero point of {argument}", value[1], f"one whole number from {limits.min} to {limits.max}")
    return Quantization(scales or (1.0,), int(zero_points[0]))


def requantization(
    x: Quantization, weights: Quantization, y: Quantization, activation: Activation | None, dtype: DType, axis: int
) -> Requantization:
    if activation and activation.kind != "clamp":
        raise invalid(
            "activation", activation.kind, "None, 'relu', 'relu6' or a clamp, since the tensors are quantized"
        )
    factors = [_fixed_point(x.scales[0] * scale / y.scales[0]) for scale in weights.scales]
    multipliers, shifts = zip(*(factors[:1] if len(set(factors)) == 1 else factors), strict=True)
    limits = np.iinfo(dtype)

    def quantized(bound: float | None, unbounded: int) -> int:
        if bound is None:
            return unbounded
        with np.errstate(over="ignore"):
            steps = float(np.clip(np.float32(bound) / np.float32(y.scales[0]), -512, 512))
        return min(max(y.zero_point + _round_half_away(steps), limits.min), limits.max)

    bounds = activation or Activation("clamp")
    low, high = quantized(bounds.low, limits.min), quantized(bounds.high, limits.max)
    return Requantization(multipliers, shifts, axis, y.zero_point, low, high)


def _round_half_away(value: float) -> int:
    return int(math.copysign(math.floor(abs(value) + 0.5), value))


def _fixed_point(multiplier: float) -> tuple[int, int]:
    """A Q31 fraction and the power of two that goes with it."""
    fraction, shift = math.frexp(multiplier)
    q31 = _round_half_away(fraction * 2**31)
    if q31 == 2**31:
        q31, shift = q31 // 2, shift + 1
    if shift > 20:
        raise invalid("the scale of input_quant * weight_quant / output_quant", multiplier, "less than 2**20")
    return (0, 0) if shift < -31 else (q31, shift)


def requantize(sums: HostArray, steps: Requantization) -> HostArray:
    """The reference, on NCHW sums. A left shift that would overflow 32 bits saturates."""
    multipliers, shifts = (np.array(table, np.int64)[:, None, None] for table in (steps.multipliers, steps.shifts))
    shifted = np.clip(sums.astype(np.int64) << np.maximum(shifts, 0), -(2**31), 2**31 - 1)
    product = shifted * multipliers
    nudged = product + np.where(product >= 0, 2**30, 1 - 2**30)
    high = np.sign(nudged) * (np.abs(nudged) >> 31)
    right = np.maximum(-shifts, 0)
    rounded = np.sign(high) * ((np.abs(high) + (1 << right >> 1)) >> right)
    return np.asarray(np.clip(rounded + steps.zero_point, steps.low, steps.high))
