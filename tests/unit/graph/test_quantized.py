"""Quantized models, planned and simulated."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic

from kernwright.core.errors import KernwrightError
from kernwright.graph.checking import Verdict, reference
from tests.networks import assert_agree, interpret, kernels_of, planned, saved
from tests.quantized_models import (
    FORMS,
    blocked_model,
    float_model,
    input_of,
    plain_onnxruntime,
    quantized,
    quantized_form,
)


def steps_of(model, inputs):
    [schedule] = planned(model, inputs, layout="nhwc")[1].schedules.values()
    return [step for step in schedule.steps if step.node]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_agrees_with_onnxruntime_and_multiplies_integers(form, tmp_path):
    path, inputs = quantized_form(form, tmp_path)
    for layout in ("nchw", "nhwc"):
        assert_agree(interpret(path, inputs, layout), plain_onnxruntime(path, inputs), 2e-2)
    kernels = set(kernels_of(path, inputs))
    assert kernels & {"integer_gemm", "integer_conv2d"}
    assert "dynamic" in form or not kernels & {"gemm", "conv2d"}


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_tensors_stay_8_bit_between_layers(form, tmp_path):
    steps = steps_of(*quantized_form(f"images-{form}-u8_s8_per_channel", tmp_path))
    assert [step.name for step in steps[:-1] if step.problem.output.itemsize > 1] == []


def test_layers_of_one_shape_share_a_problem(tmp_path):
    layers = " ".join(
        f"x_{at + 1} = Conv<pads = [1, 1, 1, 1]>(x_{at}, w8_8_3_3{'_' * at}, b8{'_' * at})" for at in range(4)
    )
    model = float_model(f"(float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {{ x_0 = Neg(x) {layers} y = Neg(x_4) }}")
    problems = [step.problem for step in steps_of(quantized(model, tmp_path), input_of(model))]
    convolutions = [problem for problem in problems if problem.op.name == "integer_conv2d"]
    assert len(convolutions) == 4
    assert len(set(convolutions[:3])) == 1


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("dtype", ["INT4", "UINT4", "INT8", "UINT8"])
def test_blocked_weights_stay_packed(dtype, zero_points):
    model = blocked_model(getattr(TensorProto, dtype), zero_points)
    inputs = input_of(model)
    assert_agree(interpret(model, inputs), plain_onnxruntime(model, inputs))
    [step] = steps_of(model, inputs)
    assert step.problem.inputs["weights"].nbytes == 6 * 96 * int(dtype[-1]) // 8


@pytest.mark.parametrize("op", ["MatMulNBits", "GatherBlockQuantized"])
@pytest.mark.parametrize("zero_points", ["", ", z"])
@pytest.mark.parametrize("bits", [4, 8])
def test_onnxruntime_s_own_packing(op, zero_points, bits):
    rng, attributes = np.random.default_rng(0), f"bits = {bits}, block_size = 16"
    q, z = (rng.integers(0, 256, (6, count), "u1") for count in (6 * bits, (3 * bits + 7) // 8))
    if op == "MatMulNBits":
        q, ends, node = (
            q.reshape(6, 3, -1),
            "(float[2, 48] x) => (float[2, 6] y)",
            f"<{attributes}, K = 48, N = 6>(x, q",
        )
    else:
        ends, node = "(int64[2, 2] x) => (float[2, 2, 48] y)", f"<{attributes}>(q, x"
    text = f"{ends} {{ y = com.microsoft.{op}{node}, s{zero_points}) }}"
    model = float_model(text, q=q, z=z, s=rng.normal(size=(6, 3)).astype("f4"))
    inputs = input_of(model) if op == "MatMulNBits" else {"x": np.array([[5, 0], [-2, 1]])}
    assert_agree(interpret(model, inputs), plain_onnxruntime(model, inputs))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_lstm(per_channel, tmp_path):
    text = """(float[5, 2, 9] x) => (float[5, 2, 2, 6] y) {
        y = LSTM<hidden_size = 6, direction = "bidirectional">(x, w2_24_9, w2_24_6, b2_48)
    }"""
    model = float_model(text)
    path, inputs = tmp_path / "quantized.onnx", input_of(model)
    quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    assert_agree(interpret(path, inputs), plain_onnxruntime(path, inputs), 2e-3)
    assert "integer_gemm" in kernels_of(path, inputs)


def test_blocks_that_no_kernel_takes_are_dequantized_at_load():
    model = blocked_model(TensorProto.INT4, True, 20, 8)
    assert_agree(interpret(model, input_of(model)), plain_onnxruntime(model, input_of(model)))


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan])
def test_a_bad_scale_is_named(scale):
    text = "(float[2] x) => (float[2] y) { q = QuantizeLinear(x, step) y = DequantizeLinear(q, step) }"
    model = float_model(text, step=np.float32(scale))
    with pytest.raises(KernwrightError, match=r"the scale 'step'.*a finite number above zero"):
        planned(model, input_of(model))


def test_a_depth_that_could_overflow_is_refused():
    model = float_model(
        "(uint8[1, 40000] x) => (int32[1, 1] y) { y = MatMulInteger(x, w) }", w=np.ones((40000, 1), "u1")
    )
    with pytest.raises(KernwrightError, match="overflow int32"):
        planned(model, {"x": np.zeros((1, 40000), "u1")})


def test_a_length_that_depends_on_the_data_passes_through_quantized_nodes():
    text = """(float[9] x) => (float[?] y) {
        positive = Greater(x, zero)
        kept = Compress<axis = 0>(x, positive)
        q = QuantizeLinear(kept, step, point)
        square = com.microsoft.QLinearMul(q, step, point, q, step, point, step, point)
        y = DequantizeLinear(square, step, point)
    }"""
    model = float_model(text, zero=np.float32(0), step=np.float32(0.03), point=np.uint8(7))
    inputs = input_of(model)
    assert_agree(interpret(model, inputs), plain_onnxruntime(model, inputs))


def test_a_bias_at_the_end_of_int32_does_not_wrap_around():
    text = """(uint8[1, 64] x) => (float[1, 2] y) {
        a = DequantizeLinear(x, step)
        b = DequantizeLinear(w, step)
        c = DequantizeLinear(bias, step)
        y = Gemm(a, b, c)
    }"""
    weights, bias = np.tile(np.int8([127, -127]), (64, 1)), np.int32([2**31 - 9, 9 - 2**31])
    model, inputs = float_model(text, step=np.float32(1), w=weights, bias=bias), {"x": np.full((1, 64), 255, "u1")}
    assert_agree(interpret(model, inputs), [np.float32(inputs["x"] @ weights.astype(int) + bias)], 1e-6)
    assert "integer_gemm" in kernels_of(model, inputs)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.MatMulNBits<K = 32, N = 8, block_size = 32, accuracy_level = 4>(x, bytes, s)",
        "w = DequantizeLinear<axis = 0, block_size = 32>(halves, s) y = MatMul(x, w)",
    ],
)
def test_the_reference_does_not_round_the_input_of_packed_weights(nodes, tmp_path):
    constants = {
        "bytes": np.full((8, 1, 16), 0x99, "u1"),
        "halves": np.ones((32, 8), helper.tensor_dtype_to_np_dtype(TensorProto.INT4)),
        "s": np.ones(8 if "NBits" in nodes else (1, 8), "f4"),
    }
    model = float_model(f"(float[2, 32] x) => (float[2, 8] y) {{ {nodes} }}", **constants)
    inputs = input_of(model)
    assert_agree([reference(saved(model, tmp_path), inputs)["y"]], [inputs["x"] @ np.ones((32, 8), "f4")], 1e-5)


def test_only_an_output_that_passed_as_a_layer_may_drift():
    verdict = Verdict(5e-2, {"drifts": 0.1, "unjudged": 0.1, "not a number": np.inf}, None, {"drifts", "not a number"})
    assert list(verdict.wrong_outputs) == ["unjudged", "not a number"]
    assert verdict._replace(errors={"drifts": 0.1}).agrees
