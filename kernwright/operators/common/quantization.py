"""Scales and zero points, and the two ways from an int32 sum to 8 bits: TensorFlow Lite's and ONNX's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import F32, S32, DType, HostArray
from kernwright.core.epilogue import Activation, Requantization
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, apply, cast, constant, load
from kernwright.core.functions import rescale
from kernwright.core.saturation import saturated
from kernwright.operators.common.arguments import plain, real

ROUNDINGS = ("tflite", "onnx")
#: Added to a sum, it makes it positive, and one bit then tells its sign.
LIFT = 2**30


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


def unpacked(data: HostArray, bits: int) -> HostArray:
    """Bytes as the values that they hold along the last axis, the low half first."""
    return data if bits == 8 else np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])


def packed(values: HostArray, bits: int) -> HostArray:
    """The reverse. An odd number of values gets a zero at its end."""
    if bits == 8:
        return values
    even = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return np.asarray(even[..., ::2] | even[..., 1::2] << 4)


def requantized(
    total: Expr, quants: Sequence[Quantization], activation: Activation | None, dtype: DType, rounding: str
) -> tuple[Expr, dict[str, HostArray]]:
    """Takes a sum to 8 bits, with every number in a table. `quants` are the input's, the weights' and the output's."""
    x, weights, y = quants
    steps = requantization(x, weights, y, activation, dtype, 0, rounding)
    kind, bounds = dtype if rounding == "onnx" else S32, {"lowest": steps.low, "highest": steps.high}
    numbers = {"output_zero": y.zero_point, **(bounds if activation else {})}
    tables = {name: np.array([number], kind) for name, number in numbers.items()}
    zero = load("output_zero", kind)
    low, high = (load(name, kind) if activation else constant(bound, kind) for name, bound in bounds.items())
    if rounding == "onnx":
        tables["multipliers"] = np.float32(x.scales[0]) * np.array(weights.scales, F32) / np.float32(y.scales[0])
        return saturated(cast(total, F32) * load("multipliers"), zero, low, high), tables
    for name, values in (("multipliers", steps.multipliers), ("shifts", steps.shifts)):
        tables[name] = np.resize(np.array(values, S32), len(weights.scales))
    return _rescaled(total, load("multipliers", S32), load("shifts", S32), (zero, low, high), dtype), tables


def can_be_lifted(steps: Requantization) -> bool:
    """Whether every channel shifts right, and yet by so little that all sums beyond `LIFT / 4` saturate."""
    return max(steps.shifts) < 0 and LIFT // 4 * 2.0 ** (min(steps.shifts) - 1) > 256


def spelled_out(total: Expr, steps: Requantization, dtype: DType, is_lifted: bool = False) -> Expr:
    """A requantization as an expression. Where its numbers differ between channels, it loads them from the tables.

    With `is_lifted` the total is `LIFT` more than the sum, and positive, which PTX rescales in half as many steps.
    """
    if len(steps.multipliers) == 1:
        multiplier, shift = constant(steps.multipliers[0], S32), constant(steps.shifts[0], S32)
    else:  # The bound changes no value, but from a bound of 0 a compiler sees that nothing is shifted left.
        most = constant(max(*steps.shifts, 0), S32)
        multiplier, shift = load("multipliers", S32), apply("min", load("shifts", S32), most)
    zero, low, high = levels = [constant(level, S32) for level in (steps.zero_point, steps.low, steps.high)]
    if max(steps.shifts) >= 0:
        return _rescaled(total, multiplier, shift, levels, dtype)
    # The sum cannot overflow, and a GPU may have one instruction for it and its bounds.
    if is_lifted:
        level = Expr("ptx_rescale_lifted", S32, (total, multiplier, shift, zero))
    else:
        level = apply("rescale", total, multiplier, shift) + zero
    return cast(apply("max", apply("min", level, high), low), dtype)


def _rescaled(total: Expr, multiplier: Expr, shift: Expr, levels: Sequence[Expr], dtype: DType) -> Expr:
    (zero, low, high), scaled = levels, apply("rescale", total, multiplier, shift)
    return cast(apply("min", apply("max", scaled, low - zero), high - zero) + zero, dtype)


def requantization(
    x: Quantization,
    weights: Quantization,
    y: Quantization,
    activation: Activation | None,
    dtype: DType,
    axis: int,
    rounding: str = "tflite",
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
        whole = round(steps) if rounding == "onnx" else _round_half_away(steps)
        return min(max(y.zero_point + whole, limits.min), limits.max)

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
    """The reference, on NCHW sums."""
    multipliers, shifts = (np.array(table, np.int64)[:, None, None] for table in (steps.multipliers, steps.shifts))
    return np.asarray(np.clip(rescale(sums, multipliers, shifts) + steps.zero_point, steps.low, steps.high))
