"""Small models in each form that onnxruntime's quantizer writes."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

_IMAGES = """(float[2, 3, 12, 12] x) => (float[2, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w8_3_3_3, b8)
    b = Relu(a)
    c = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b)
    d = Conv<pads = [1, 1, 1, 1], group = 8>(c, w8_1_3_3)
    e = Conv(d, w8_8_1_1, b8_)
    f = Add(e, c)
    g = Sigmoid(f)
    h = Mul(f, g)
    i = Concat<axis = 1>(h, c)
    j = Resize<mode = "nearest">(i, "", twice)
    p = Resize<mode = "linear">(j, "", twice)
    k = Conv<strides = [4, 4], pads = [0, 0, 1, 1]>(p, w6_16_3_3)
    l = LeakyRelu(k)
    m = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1>(l)
    n = GlobalAveragePool(m)
    o = Flatten(n)
    y = Gemm<transB = 1>(o, w5_6, b5)
}"""
_TOKENS = """(float[2, 7, 48] x) => (float[2, 7, 10] y) {
    a = MatMul(x, w48_32)
    b = Add(a, b32)
    c = Transpose<perm = [0, 2, 1]>(b)
    d = MatMul(b, c)
    e = Softmax<axis = -1>(d)
    f = MatMul(e, b)
    y = MatMul(f, w32_10)
}"""
_U8, _S8 = QuantType.QUInt8, QuantType.QInt8
#: Signed weights have 7 bits, since onnxruntime's own kernels saturate on more where the processor lacks VNNI.
_TYPES = {
    "u8_u8": {"weight_type": _U8},
    "u8_s8_per_channel": {"weight_type": _S8, "per_channel": True, "reduce_range": True},
}
_STATIC = {name: {"activation_type": _U8, **own} for name, own in _TYPES.items()}
_STATIC["s8_s8"] = {"activation_type": _S8, "weight_type": _S8, "reduce_range": True}
FORMS = [
    *(f"{kind}-{form}-{types}" for kind in ("images", "tokens") for form in ("QDQ", "QOperator") for types in _STATIC),
    *("images-dynamic-u8_u8", "tokens-dynamic-u8_u8", "tokens-dynamic-u8_s8_per_channel"),
]


def float_model(text, **constants):
    """A name such as w8_3 or b8 stands for random weights of that shape."""
    graph, rng = parser.parse_graph(f"model {text}"), np.random.default_rng(0)
    for name in dict.fromkeys(name for node in graph.node for name in node.input):
        if name in constants:
            graph.initializer.append(numpy_helper.from_array(np.asarray(constants[name]), name))
        elif name[1:2].isdigit():
            shape = [int(extent) for extent in name[1:].split("_") if extent]
            deviation = np.prod(shape[1:] if len(shape) > 2 else shape[:1]) ** -0.5
            graph.initializer.append(numpy_helper.from_array(rng.normal(0, deviation, shape).astype("f4"), name))
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def input_of(model):
    shape = [own.dim_value for own in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": np.random.default_rng(1).normal(0.3, 1, shape).astype("f4")}


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self._waiting = [inputs]

    def get_next(self):
        return self._waiting.pop() if self._waiting else None


def quantized(model, folder, form="QDQ", types="u8_s8_per_channel"):
    """The path of the quantized model."""
    source, path = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(model, source)
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **_TYPES[types])
    else:
        data = _Calibration(input_of(model))
        quantization.quantize_static(source, path, data, quant_format=QuantFormat[form], **_STATIC[types])
    return path


def quantized_form(name, folder):
    """A path and inputs."""
    kind, form, types = name.split("-")
    model = float_model(_IMAGES if kind == "images" else _TOKENS, twice=np.float32([1, 1, 2, 2]))
    return quantized(model, folder, form, types), input_of(model)


def blocked_model(dtype, zero_points, depth=80, block=32):
    """A product with weights that are dequantized by blocks. `dtype` is one of ONNX's."""
    rng, shape = np.random.default_rng(0), (-(-depth // block), 6)
    kind = helper.tensor_dtype_to_np_dtype(dtype)
    low, count = (-8 if kind.name == "int4" else -128 if kind.name == "int8" else 0), 16 if "4" in kind.name else 256
    constants = {
        "q": rng.integers(low, low + count, (depth, 6)).astype(kind),
        "s": rng.uniform(-0.1, 0.1, shape).astype("f4"),
        "z": rng.integers(low, low + count, shape).astype(kind),
    }
    text = f"""(float[2, 3, {depth}] x) => (float[2, 3, 6] y) {{
        w = DequantizeLinear<axis = 0, block_size = {block}>(q, s{", z" * zero_points})
        y = MatMul(x, w)
    }}"""
    return float_model(text, **constants)


def plain_onnxruntime(model, inputs):
    """Node by node, as the model says it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, inputs)
