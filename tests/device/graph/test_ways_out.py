"""What `load_onnx` offers beyond a file with fixed shapes and known operators."""

import numpy as np
import onnx
import pytest

import kernwright
from kernwright import InvalidArgumentError, UnsupportedError
from kernwright.graph import instances
from tests.commands import run
from tests.graphs import assert_same
from tests.networks import run_onnxruntime, saved, small_model
from tests.onnx_forms import noise
from tests.unit.graph.test_precision import overflowing

LINEAR = small_model("(float[N,T,8] x) => (y) { a = MatMul(x, w) y = Tanh(a) }", w=noise(8, 4096))
X = noise(1, 2, 8)
AXPY = kernwright.custom_op(
    "axpy",
    template="""kernel void axpy(global const float *x, global const float *addend, global float *y) {
        y[get_global_id(0)] = {{ alpha }}f * x[get_global_id(0)] + addend[get_global_id(0)];
    }""",
    scalars={"alpha": 1.0},
    grid=lambda x: (x.size,),
    reference=lambda x, addend, alpha: alpha * x + addend,
)


def test_a_model_may_be_a_path_bytes_or_a_proto(device, tmp_path):
    path = saved(LINEAR, tmp_path)
    models = [kernwright.load_onnx(source, device=device) for source in (str(path), path.read_bytes(), LINEAR)]
    for model in (*models, kernwright.load_onnx(path=path, device=device)):
        assert_same(model.run({"x": X}), run_onnxruntime(LINEAR, {"x": X}))
    with pytest.raises(InvalidArgumentError, match="its bytes, or an onnx"):
        kernwright.load_onnx(LINEAR.graph)


def test_a_new_shape_is_compiled_once_and_shares_the_weights(device, monkeypatch):
    compiled, make = [], instances.Instance
    monkeypatch.setattr(instances, "Instance", lambda *given: compiled.append(make(*given)) or compiled[-1])
    model = kernwright.load_onnx(LINEAR, {"x": (1, 2, 8)}, device=device)
    for x in (noise(2, 3, 8), X, noise(1, 0, 8), noise(2, 3, 8)):
        assert_same(model.run({"x": x}), [np.tanh(x @ noise(8, 4096))])
    assert len(compiled) == 3
    assert len({id(array) for own in compiled for array in own.loaded.program.weights.values()}) == 1
    assert model.inputs["x"].shape == (1, 2, 8)
    [layer] = model.layers
    assert (layer.name, layer.config_id[:4], layer.origin) == ("a", "gemm", "default") and layer.launches >= 1


def test_open_shapes_wait_for_the_first_run(device):
    model = kernwright.load_onnx(LINEAR, device=device)
    with pytest.raises(InvalidArgumentError, match="set it with shapes"):
        model.layers  # noqa: B018
    model.run({"x": X})
    assert model.outputs["y"].shape == (1, 2, 4096)


def test_an_input_that_decides_a_shape_may_change(device):
    source = small_model("(float[6] x, int64[1] k) => (y, z) { y, i = TopK(x, k) z = Add(i, k) }")
    model = kernwright.load_onnx(source, device=device)
    for k in (2, 4, 2):
        inputs = {"x": noise(6), "k": np.array([k])}
        assert_same(model.run(inputs), run_onnxruntime(source, inputs))


def test_outputs_stop_before_what_is_not_supported(device):
    source = small_model("(float[2,2] x) => (y) { hidden = Relu(x) y = Det(hidden) }")
    x = noise(2, 2)
    got = kernwright.load_onnx(source, device=device, outputs=["hidden", "x", "hidden"]).run({"x": x})
    assert_same(got, [np.maximum(x, 0), x, np.maximum(x, 0)])
    with pytest.raises(InvalidArgumentError, match="such as 'hidden'"):
        kernwright.load_onnx(source, device=device, outputs=["hiden"])


@pytest.mark.parametrize(("node", "key"), [("own.Axpy", "own::Axpy"), ("own.Axpy", "Axpy"), ("Gemm", "Gemm")])
def test_a_custom_operator_computes_a_node(opencl, node, key):
    source = small_model(
        f"(float[2,8] x) => (y) {{ a = Neg(x) b = {node}<alpha=3.0>(a, w) y = Abs(b) }}", w=noise(2, 8)
    )
    source.opset_import.append(onnx.helper.make_opsetid("own", 1))
    x = noise(2, 8) + 1
    for dtype in (None, "f16"):
        model = kernwright.load_onnx(source, None, dtype, opencl, custom_ops={key: AXPY})
        assert_same(model.run({"x": x}), [np.abs(-3 * x + noise(2, 8))])


def test_a_custom_operator_must_fit_its_node(opencl):
    source = small_model("(float[8] x) => (y) { y = Det<colour=1>(x, x) }")
    with pytest.raises(UnsupportedError, match="does not fit the node"):
        kernwright.load_onnx(source, device=opencl, custom_ops={"Det": AXPY})


@pytest.mark.parametrize("on_device", [False, True])
def test_a_length_that_depends_on_the_data(device, on_device):
    text = """(float[6,2] x) => (y, n) {
        s = ReduceMax<axes=[1], keepdims=0>(x) keep = Greater(s, zero) at = NonZero(keep) rows = Transpose(at)
        kept = GatherND(x, rows) y = Exp(kept) n = Shape(y)
    }"""
    source = small_model(text, zero=np.float32(0))
    model = kernwright.load_onnx(source, device=device)
    for x in (noise(6, 2), np.ones((6, 2), "f4"), -np.ones((6, 2), "f4")):
        got = [y.get() for y in model.run({"x": device.to_device(x)})] if on_device else model.run({"x": x})
        assert_same(got, run_onnxruntime(source, {"x": x}))


def test_check_finds_the_layer_that_overflows_and_says_how_to_keep_it(device, tmp_path):
    source, inputs = overflowing()
    np.save(tmp_path / "x.npy", inputs["x"])
    command = f"run {saved(source, tmp_path)} --input {tmp_path / 'x.npy'} --dtype f16 --check"
    assert "--keep-f32 MatMul1" in " ".join(run(command, status=1).output.split())
    assert "Every layer agrees" in run(f"{command} --keep-f32 MatMul1").output
