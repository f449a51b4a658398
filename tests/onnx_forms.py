"""Spellings that ONNX's node tests lack, most of them from old opsets."""

import numpy as np

from tests.networks import small_model


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


_IMAGE = "(float[2,4,7,6] x) => (y)"
_SIGNAL = "(float[2,4,9] x) => (y)"
FORMS = {
    "softmax over merged axes": (9, _IMAGE, "y = Softmax(x)"),
    "softmax from a later axis": (11, _IMAGE, "y = LogSoftmax<axis=-2>(x)"),
    "clip by attributes": (9, _IMAGE, "y = Clip<min=-0.5, max=0.25>(x)"),
    "clip on one side": (9, _IMAGE, "y = Clip<max=0.25>(x)"),
    "clip by constants": (13, _IMAGE, 'y = Clip(x, "", half)'),
    "slice by attributes": (9, _IMAGE, "y = Slice<starts=[1,-3], ends=[3,99], axes=[1,3]>(x)"),
    "slice backwards from far before": (13, _IMAGE, "y = Slice(x, far, far, two, back)"),
    "slice backwards to the start": (13, _IMAGE, "y = Slice(x, back, far, two, back)"),
    "pad by attributes": (9, _IMAGE, "y = Pad<pads=[0,0,1,2,0,1,0,3], value=1.5>(x)"),
    "pad that also crops": (9, _IMAGE, 'y = Pad<pads=[0,0,-1,2,0,0,2,-2], mode="edge">(x)'),
    "split by attribute": (11, _IMAGE, "a, b = Split<axis=1, split=[1,3]>(x) y = Concat<axis=1>(b, a, x)"),
    "squeeze by attributes": (11, _IMAGE, "a = Unsqueeze<axes=[-1,0]>(x) y = Squeeze<axes=[0]>(a)"),
    "upsample by attribute": (7, _IMAGE, "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)"),
    "linear upsample": (9, _IMAGE, 'y = Upsample<mode="linear">(x, up)'),
    "first resize, up": (10, _IMAGE, "y = Resize(x, up)"),
    "first resize, down": (10, _IMAGE, "y = Resize(x, down)"),
    "resize with empty inputs": (11, _IMAGE, 'y = Resize<mode="linear">(x, none, none, sizes)'),
    "resize that keeps the shape": (13, _IMAGE, 'y = Resize<mode="linear">(x, "", slight)'),
    "resize of a signal": (13, _SIGNAL, 'y = Resize<mode="linear">(x, "", longer)'),
    "mean by attribute": (13, _IMAGE, "y = ReduceMean<axes=[-1,1], keepdims=0>(x)"),
    "same padding, lower": (11, _IMAGE, 'y = Conv<auto_pad="SAME_LOWER", strides=[2,1], group=2>(x, filters)'),
    "same padding, upper": (11, _IMAGE, 'y = Conv<auto_pad="SAME_UPPER", strides=[3,2], group=2>(x, filters)'),
    "uneven padding": (11, _IMAGE, "y = Conv<pads=[0,1,2,3], dilations=[2,1], group=2>(x, filters)"),
    "convolution of a signal": (11, _SIGNAL, "y = Conv<pads=[2,1], strides=[2], dilations=[2]>(x, taps, four)"),
    "pool in ceil mode": (11, _IMAGE, "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)"),
    "LRN's pool": (11, "(float[2,1,8,3,4] x) => (y)", "y = AveragePool<kernel_shape=[5,1,1]>(x)"),
    "norm of a signal": (15, _SIGNAL, "y = BatchNormalization(x, four, four, four, four)"),
    "norm of vectors": (15, "(float[3,4] x) => (y)", "y = BatchNormalization(x, four, four, four, four)"),
    "numbers on either side": (13, _IMAGE, "a = Sub(half, x) b = Div(a, half) c = Sub(b, half) y = Mul(half, c)"),
    "a number of higher rank": (13, "(float[3] x) => (y)", "y = Add(x, boxed)"),
    "slopes by channel": (9, _IMAGE, "y = PRelu(x, slopes)"),
    "one index": (13, _IMAGE, "y = Gather<axis=2>(x, last)"),
    "channels reversed": (13, _IMAGE, "y = Gather<axis=1>(x, reverse)"),
    "top k by attribute": (9, _IMAGE, "y, at = TopK<k=3, axis=2>(x)"),
    "the first scatter": (9, "(float[3,4] x) => (y)", "y = Scatter<axis=1>(x, places, updates)"),
    "group norm by group": (18, _IMAGE, "y = GroupNormalization<num_groups=4>(x, four, four)"),
    "resize of inner axes": (13, _IMAGE, 'y = Resize<mode="linear">(x, "", inner)'),
    "einsum that broadcasts": (13, _IMAGE, 'y = Einsum<equation="...hw,...hv->...vw">(x, x)'),
    "einsum of three": (13, _SIGNAL, 'y = Einsum<equation="nct,c,mct->mn">(x, four, x)'),
    "transposed signal": (11, _SIGNAL, "y = ConvTranspose<strides=[2], pads=[1,0], output_padding=[1]>(x, taps)"),
    "an unused mask": (9, _IMAGE, "a, mask = Dropout<ratio=0.5>(x) y = Relu(a)"),
    "halves": (13, "(float16[2,4,7,6] x) => (y)", "a = Conv<group=2>(x, halves) b = Relu(a) y = Cast<to=1>(b)"),
}
_WEIGHTS = {
    "places": [[3, -4], [1, 2]],
    "updates": noise(2, 2),
    "inner": np.float32([1, 2, 1.5, 1]),
    "half": np.float32(0.5),
    "boxed": np.float32([[[2]]]),
    "far": [-99],
    "two": [2],
    "back": [-1],
    "last": -1,
    "reverse": np.int32([2, 1, 0]),
    "none": np.float32([]),
    "sizes": [2, 4, 10, 5],
    "up": np.float32([1, 1, 1.5, 2]),
    "down": np.float32([1, 1, 0.6, 0.7]),
    "slight": np.float32([1, 1, 1.1, 1.1]),
    "longer": np.float32([1, 1, 2.5]),
    "four": np.float32([0.5, 1, 2, 3]),
    "slopes": noise(4, 1, 1),
    "filters": noise(6, 2, 2, 3),
    "halves": noise(6, 2, 2, 3, dtype=np.float16),
    "taps": noise(4, 4, 3),
}


def form_model(form):
    """The model, and its tolerance as a share of the output's range."""
    opset, signature, body = FORMS[form]
    return small_model(f"{signature} {{ {body} }}", opset, **_WEIGHTS), 2e-3 if "float16" in signature else 1e-5
