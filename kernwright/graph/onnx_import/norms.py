"""Normalisations. All but batch norm and LRN are formulas, so they come out as an exporter's own spelling would."""

import math
from typing import Any, Literal

from kernwright.core.dtypes import F32
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.core.expression import Expr, apply, select
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import checked_axes, checked_axis, converts
from kernwright.graph.onnx_import.elementwise import converted
from kernwright.graph.onnx_import.windows import planar
from kernwright.operators.common.formulas import rms_normalized, scaled_and_shifted, standardized


@converts("BatchNormalization")
def _batch_normalization(
    build: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Value:
    if any(build.step.outputs[1:]):
        raise UnsupportedError("only its first output is supported: with the others it is in training mode")
    given = {"mean": mean, "var": var, "gamma": gamma, "beta": beta}
    inputs = {name: own if own.dtype == x.dtype else converted(build, own, F32) for name, own in given.items()}
    return build.reshape(build.call("batch_norm", {"x": planar(build, x), **inputs}, epsilon=epsilon), x.shape)


@converts("LRN")
def _lrn(build: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    y = build.call("lrn", {"x": planar(build, x)}, size=size, alpha=alpha, beta=beta, kappa=bias)
    return build.reshape(y, x.shape)


def _standardized(build: Builder, x: Value, factors: list[Value], axes: range, epsilon: float) -> Value:
    def formula(x: Expr, scale: Expr, bias: Expr | None = None) -> Expr:
        return scaled_and_shifted(standardized(x, epsilon), scale, bias)

    return _same_shape(build.map(formula, x, *factors, axes=axes), x)


def _same_shape(y: Value, x: Value) -> Value:
    if y.shape != x.shape:
        raise invalid("the shape of the scale or the bias", y.shape, f"one that broadcasts to {x.shape}")
    return y


@converts("LayerNormalization")
def _layer_normalization(
    build: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = range(checked_axis(axis, len(x.shape)), len(x.shape))
    y = _standardized(build, x, [scale, bias] if bias else [scale], axes, epsilon)
    wide = converted(build, x, F32)
    mean = build.reduce(lambda x: apply("mean", x), wide, axes=axes)
    return [y, mean, build.reduce(lambda x: apply("rsqrt", apply("variance", x) + epsilon), wide, axes=axes)]


@converts("RMSNormalization")
def _rms_normalization(
    build: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = range(checked_axis(axis, len(x.shape)), len(x.shape))
    y = build.map(lambda x, scale: rms_normalized(x, epsilon) * scale, x, scale, axes=axes, dtype=scale.dtype)
    return _same_shape(y, x)


@converts("GroupNormalization")
def _group_normalization(
    build: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if len(x.shape) < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise invalid("the shape of the input", x.shape, f"a batch, and channels that make {num_groups} groups")
    # Opset 18 has a scale and a bias for each group, and later ones for each channel.
    if {scale.shape, bias.shape} - {x.shape[1:2], (num_groups,)}:
        raise invalid("the shapes of the scale and the bias", (scale.shape, bias.shape), f"{x.shape[1:2]}")
    groups = build.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    ones = (1,) * len(x.shape[2:])
    factors = [build.reshape(own, (num_groups, own.shape[0] // num_groups, *ones)) for own in (scale, bias)]
    return build.reshape(_standardized(build, groups, factors, range(2, len(groups.shape)), epsilon), x.shape)


@converts("InstanceNormalization")
def _instance_normalization(build: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _group_normalization(build, x, scale, bias, num_groups=math.prod(x.shape[1:2]), epsilon=epsilon)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(build: Builder, x: Value, *, axes: Any = (0, 2, 3)) -> Value:
    def formula(x: Expr) -> Expr:
        return (x - apply("mean", x) - apply("residue", x)) / (apply("sqrt", apply("variance", x)) + 1e-9)

    return build.map(formula, x, axes=checked_axes(axes, len(x.shape)))


@converts("LpNormalization")
def _lp_normalization(build: Builder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    def formula(x: Expr) -> Expr:
        length = apply("reduce_sum", abs(x)) if p == 1 else apply("sqrt", apply("reduce_sum", x * x))
        return select(apply("equal", length, 0), 0, x / length)

    return build.map(formula, x, axes=[checked_axis(axis, len(x.shape))])
