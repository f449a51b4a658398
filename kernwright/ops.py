"""The operators. docs/operators.md gives their exact meanings.

NumPy arrays in give a NumPy array out. Device arrays in give one out, with no copy and no wait. `out` receives the
result, and `device` chooses where NumPy arrays go.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from kernwright.api.calling import call
from kernwright.api.tuning import DeviceLike
from kernwright.operators import REGISTRY

__all__ = list(REGISTRY)

#: A device array, a constant, or anything that numpy.asarray takes.
Tensor = Any
#: An int, (height, width), or for padding four numbers or two pairs. A list or an integer array will do for a tuple.
Sizes = Any
#: Whole numbers: axes, or one number for each axis.
Integers = Any
#: None, "relu", "relu6", "sigmoid", "silu", "hardswish", "gelu", "gelu_tanh", ("clamp", low, high) or
#: ("leaky_relu", slope).
Activation = Any
#: (scale, zero_point)
Quantization = Any

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _operator(function: _Function) -> _Function:
    """Lets `describe` find the definition behind a function."""
    function._op = REGISTRY[function.__name__]  # type: ignore[attr-defined]
    return function


@_operator
def depthwise_conv2d(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    activation: Activation = None,
    input_quant: Quantization = None,
    weight_quant: Quantization = None,
    output_quant: Quantization = None,
    rounding: str = "tflite",
    layout: str = "NCHW",
    arithmetic: str = "f32",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """Convolves each channel with its own filters: (C*m, 1, kh, kw) for NCHW, (1, kh, kw, C*m) for NHWC."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    quantization = {"input_quant": input_quant, "weight_quant": weight_quant, "output_quant": output_quant}
    params = {**window, **quantization, "rounding": rounding, "activation": activation}
    params.update(layout=layout, arithmetic=arithmetic)
    return call(REGISTRY["depthwise_conv2d"], (x, weights, bias), params, out, device)


@_operator
def space_to_batch(
    x: Tensor,
    *,
    block: Sizes,
    padding: Sizes = 0,
    zero_point: float = 0,
    layout: str = "NCHW",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """Pads with `zero_point`, then deals the pixels of each block into the batch."""
    params = {"block": block, "padding": padding, "zero_point": zero_point, "layout": layout}
    return call(REGISTRY["space_to_batch"], (x,), params, out, device)


@_operator
def batch_to_space(
    x: Tensor, *, block: Sizes, crop: Sizes = 0, layout: str = "NCHW", out: Tensor = None, device: DeviceLike = None
) -> Tensor:
    """Undoes `space_to_batch`, then crops."""
    return call(REGISTRY["batch_to_space"], (x,), {"block": block, "crop": crop, "layout": layout}, out, device)


@_operator
def reorg(
    x: Tensor, *, stride: int, order: str = "dcr", layout: str = "NCHW", out: Tensor = None, device: DeviceLike = None
) -> Tensor:
    """Moves each block of pixels into the channels, in the order "dcr", "crd" or "darknet"."""
    return call(REGISTRY["reorg"], (x,), {"stride": stride, "order": order, "layout": layout}, out, device)


@_operator
def lrn(
    x: Tensor,
    *,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    kappa: float = 1.0,
    kind: str = "cross_map",
    scaled: bool = True,
    layout: str = "NCHW",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """x / (kappa + coeff * sum(x²))**beta over a window: "cross_map", "in_map_1d" or "in_map_2d"."""
    params = {"size": size, "alpha": alpha, "beta": beta, "kappa": kappa, "kind": kind, "scaled": scaled}
    return call(REGISTRY["lrn"], (x,), {**params, "layout": layout}, out, device)


@_operator
def batch_norm(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor = None,
    beta: Tensor = None,
    *,
    epsilon: float = 1e-5,
    activation: Activation = None,
    layout: str = "NCHW",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """gamma * (x - mean) / sqrt(var + epsilon) + beta, for each channel. `out` may be x."""
    params = {"epsilon": epsilon, "activation": activation, "layout": layout}
    return call(REGISTRY["batch_norm"], (x, mean, var, gamma, beta), params, out, device)


@_operator
def interleave4x4(a: Tensor, *, out: Tensor = None, device: DeviceLike = None) -> Tensor:
    """out[m // 4, 4 * k + m % 4] = a[m, k], with zeros in the tail."""
    return call(REGISTRY["interleave4x4"], (a,), {}, out, device)


@_operator
def transpose1xw(b: Tensor, *, out: Tensor = None, device: DeviceLike = None) -> Tensor:
    """With w = 16 // itemsize, out[n // w, k * w + n % w] = b[k, n], with zeros in the tail."""
    return call(REGISTRY["transpose1xw"], (b,), {}, out, device)


@_operator
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    activation: Activation = None,
    a_quant: Quantization = None,
    b_quant: Quantization = None,
    output_quant: Quantization = None,
    rounding: str = "tflite",
    arithmetic: str = "f32",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """alpha * op(a) @ op(b) + beta * c. `c` and leading batch axes broadcast, and `out` may be c."""
    params = {
        "alpha": alpha,
        "beta": beta,
        "trans_a": trans_a,
        "trans_b": trans_b,
        "activation": activation,
        "a_quant": a_quant,
        "b_quant": b_quant,
        "output_quant": output_quant,
        "rounding": rounding,
        "arithmetic": arithmetic,
    }
    return call(REGISTRY["gemm"], (a, b, c), params, out, device)


@_operator
def gemm_nbits(
    a: Tensor,
    weights: Tensor,
    scales: Tensor,
    zero_points: Tensor = None,
    bias: Tensor = None,
    *,
    bits: int = 4,
    block: int = 32,
    activation: Activation = None,
    arithmetic: str = "f32",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """a @ weights.T, for uint8 weights (N, ceil(K/block), block*bits/8) that stay packed, with a scale per block."""
    params = {"bits": bits, "block": block, "activation": activation, "arithmetic": arithmetic}
    return call(REGISTRY["gemm_nbits"], (a, weights, scales, zero_points, bias), params, out, device)


@_operator
def conv2d(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    residual: Tensor = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
    input_quant: Quantization = None,
    weight_quant: Quantization = None,
    output_quant: Quantization = None,
    rounding: str = "tflite",
    layout: str = "NCHW",
    arithmetic: str = "f32",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """Weights are (O, I/groups, kh, kw) for NCHW, (O, kh, kw, I/groups) for NHWC. `out` may be the residual."""
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    quantization = {"input_quant": input_quant, "weight_quant": weight_quant, "output_quant": output_quant}
    params = {**window, **quantization, "rounding": rounding, "activation": activation}
    params.update(layout=layout, arithmetic=arithmetic)
    return call(REGISTRY["conv2d"], (x, weights, bias, residual), params, out, device)


@_operator
def conv_transpose2d(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
    layout: str = "NCHW",
    arithmetic: str = "f32",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """Weights are (I, O/groups, kh, kw) for NCHW, (I, kh, kw, O/groups) for NHWC."""
    window = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    params = {**window, "groups": groups, "activation": activation, "layout": layout, "arithmetic": arithmetic}
    return call(REGISTRY["conv_transpose2d"], (x, weights, bias), params, out, device)


@_operator
def pool2d(
    x: Tensor,
    *,
    kernel: Sizes,
    kind: str = "max",
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
    layout: str = "NCHW",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """The "max" or the "average" of each window. Padding is left out, unless `count_padding` counts it as zeros."""
    params = {
        "kernel": kernel,
        "kind": kind,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
        "count_padding": count_padding,
        "layout": layout,
    }
    return call(REGISTRY["pool2d"], (x,), params, out, device)


@_operator
def elementwise(
    a: Tensor,
    b: Tensor = None,
    *,
    function: str,
    scale: float = 1.0,
    shift: float = 0.0,
    activation: Activation = None,
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """activation(function(a, b) * scale + shift), with NumPy's broadcasting. `out` may be a or b."""
    params = {"function": function, "scale": scale, "shift": shift, "activation": activation}
    return call(REGISTRY["elementwise"], (a, b), params, out, device)


@_operator
def reduce_mean(
    x: Tensor, *, axes: Integers, keepdims: bool = True, out: Tensor = None, device: DeviceLike = None
) -> Tensor:
    """The mean over `axes`, which stay with extent 1 if `keepdims`."""
    return call(REGISTRY["reduce_mean"], (x,), {"axes": axes, "keepdims": keepdims}, out, device)


@_operator
def softmax(x: Tensor, *, axis: int = -1, out: Tensor = None, device: DeviceLike = None) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis, without overflow."""
    return call(REGISTRY["softmax"], (x,), {"axis": axis}, out, device)


@_operator
def resize(
    x: Tensor,
    *,
    size: Sizes,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    scales: Any = None,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    layout: str = "NCHW",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """Scales an image to `size`, by the "nearest" pixel, "linear" or "cubic" interpolation, as ONNX's Resize does."""
    params = {
        "size": size,
        "mode": mode,
        "coordinates": coordinates,
        "rounding": rounding,
        "scales": scales,
        "cubic_coefficient": cubic_coefficient,
        "exclude_outside": exclude_outside,
        "antialias": antialias,
        "layout": layout,
    }
    return call(REGISTRY["resize"], (x,), params, out, device)


@_operator
def depth_to_space(
    x: Tensor, *, block: Sizes, order: str = "dcr", layout: str = "NCHW", out: Tensor = None, device: DeviceLike = None
) -> Tensor:
    """Spreads channels over blocks of pixels. It undoes `reorg` in the order "dcr" or "crd"."""
    return call(REGISTRY["depth_to_space"], (x,), {"block": block, "order": order, "layout": layout}, out, device)


@_operator
def transpose(x: Tensor, *, axes: Integers, out: Tensor = None, device: DeviceLike = None) -> Tensor:
    """A copy whose axis i is axis axes[i] of x."""
    return call(REGISTRY["transpose"], (x,), {"axes": axes}, out, device)


@_operator
def slice(
    x: Tensor,
    *,
    starts: Integers,
    stops: Integers,
    steps: Integers = None,
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """A copy of x[start:stop:step], with one of each for every axis."""
    return call(REGISTRY["slice"], (x,), {"starts": starts, "stops": stops, "steps": steps}, out, device)


@_operator
def pad(
    x: Tensor,
    *,
    before: Integers,
    after: Integers,
    mode: str = "constant",
    value: float = 0,
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """Pads each axis as numpy.pad does, in the mode "constant", "reflect" or "edge"."""
    return call(REGISTRY["pad"], (x,), {"before": before, "after": after, "mode": mode, "value": value}, out, device)


@_operator
def concat(a: Tensor, b: Tensor, *, axis: int, out: Tensor = None, device: DeviceLike = None) -> Tensor:
    """a, and then b, along an axis."""
    return call(REGISTRY["concat"], (a, b), {"axis": axis}, out, device)


@_operator
def cast(x: Tensor, *, dtype: Any, out: Tensor = None, device: DeviceLike = None) -> Tensor:
    """Converts between f32 and f16."""
    return call(REGISTRY["cast"], (x,), {"dtype": dtype}, out, device)


@_operator
def layer_norm(
    x: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on."""
    return call(REGISTRY["layer_norm"], (x, scale, bias), {"axis": axis, "epsilon": epsilon}, out, device)


@_operator
def rms_norm(
    x: Tensor,
    scale: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """x / sqrt(mean(x²) + epsilon) * scale, over the axes from `axis` on."""
    return call(REGISTRY["rms_norm"], (x, scale), {"axis": axis, "epsilon": epsilon}, out, device)


@_operator
def group_norm(
    x: Tensor,
    scale: Tensor = None,
    bias: Tensor = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    activation: Activation = None,
    layout: str = "NCHW",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """Normalises each group of channels of each image. `scale` and `bias` have one value for each channel."""
    params = {"groups": groups, "epsilon": epsilon, "activation": activation, "layout": layout}
    return call(REGISTRY["group_norm"], (x, scale, bias), params, out, device)


@_operator
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    arithmetic: str = "f32",
    out: Tensor = None,
    device: DeviceLike = None,
) -> Tensor:
    """softmax(q @ k.T * scale + mask) @ v for each head. A bool mask is true where a key counts."""
    params = {"scale": scale, "causal": causal, "arithmetic": arithmetic}
    return call(REGISTRY["attention"], (q, k, v, mask), params, out, device)
