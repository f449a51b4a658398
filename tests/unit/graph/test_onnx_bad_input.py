import subprocess
import sys

import numpy as np
import onnx
import pytest

from kernwright import InvalidArgumentError, KernwrightError, UnsupportedError
from kernwright.graph.onnx_import import read_onnx
from tests.networks import network, saved, small_model

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


def refusal(model, folder, shapes=None, error=UnsupportedError):
    with pytest.raises(error) as caught:
        read_onnx(saved(model, folder), shapes)
    return str(caught.value)


def test_everything_unsupported_is_in_one_message(tmp_path):
    text = """(float[1,2,H,W] x, double[2] ids) => (y) {
        a = Det(x) b = Det(a) c = vendor.Magic(b)
        d = Resize<mode="area", antialias=2>(c, "", scales) e = Relu<colour=1>(d) f = Conv(e, cube)
        g, where = MaxPool<kernel_shape=[2,2]>(f) h = Reshape(g, where) y = Mul(h, ids)
    }"""
    model = small_model(text, 18, scales=np.float32([1, 1, 2, 2]), cube=np.ones((2,) * 5, np.float32))
    assert refusal(model, tmp_path).splitlines()[1:-1] == [
        "  an input is of type float64; expected float32, float16, bool or an integer (at ids)",
        "  Det: the operator is not supported (at a, b)",
        "  vendor.Magic: the operator is not supported (at c)",
        "  Resize: mode='area' is not supported, only 'nearest' or 'linear' or 'cubic' (at d)",
        "  Resize: antialias=2 is not supported, only 0 or 1 (at d)",
        "  Relu: the attribute 'colour' is not supported (at e)",
        "  Conv: only 1-D and 2-D convolutions are supported (at f)",
        "  MaxPool: only its first output is supported (at g)",
        "  Reshape: its input 'shape' must be a constant, or follow from shapes and constants (at h)",
    ]


def test_a_refusal_names_the_ways_out(tmp_path):
    message = refusal(small_model("(float[2,2] x) => (y) { y = Det(x) }"), tmp_path)
    assert "custom_ops=" in message and "outputs=" in message


def test_what_follows_an_unsupported_node_is_not_blamed(tmp_path):
    model = small_model("(float[2] x) => (y) { a = Det(x) s = Shape(a) y = Reshape(a, s) }")
    assert refusal(model, tmp_path).splitlines()[1:-1] == ["  Det: the operator is not supported (at a)"]


def test_a_branch_on_the_input_is_refused(tmp_path):
    branches = "then_branch = t () => (p) { p = Relu(a) }, else_branch = e () => (q) { q = Relu(x) }"
    message = refusal(small_model(f"(float[17] x) => (y) {{ a = Det(x) y = If<{branches}>(x) }}"), tmp_path)
    assert "Det: the operator" in message and "If: its condition must be a constant" in message


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Conv(x, w)", "Conv: the shape of the input"),
        ("y = Add(x, w)", "shapes that broadcast"),
        ("y = Reshape(x, five)", "as many elements as in (1, 2, 4, 4)"),
        ("y = Concat<axis=1>(x, w)", "along axis 1 alone"),
        ("y = Transpose<perm=[0,0,1,2]>(x)", "each axis"),
        ("y = Softmax<axis=4>(x)", "rank 4"),
        ("y = Gather(x, five)", "an axis of 1"),
        ("y = Cast<to=11>(x)", "Cast: "),
        ("y = MaxPool<kernel_shape=[2,2], strides=[0,1]>(x)", "strides"),
        ("a = Gemm<transB=1>(w, w) y = Pad(x, five, a)", "'value' must be a constant"),
        ('y = Einsum<equation="ab,bc">(x, w)', "a letter for each of 4 axes"),
        ("y = GatherElements(x, five)", "the shape of the indices"),
        ("y = LayerNormalization(x, w)", "broadcast"),
        ("a = NonZero(x) y = CumSum(a, one)", "depends on the data"),
        ("a = NonZero(x) y = ReduceSum(a, back)", "depends on the data"),
        ("y = MaxPool(x)", "kernel_shape"),
        ('y = Flatten<axis="one">(x)', "not valid"),
        ("y = ConstantOfShape(vast)", "too large"),
        ("y = Expand(one, vast)", "too large"),
        ("y = Tile(w, vast)", "too large"),
        ("y = Range(one, far, one)", "too large"),
        ("a = Range(one, near, one) b = Unsqueeze(a, back) y = Add(a, b)", "too large"),
    ],
)
def test_a_node_that_makes_no_sense_is_named(body, expected, tmp_path):
    weights = {"w": WEIGHTS, "five": [5], "vast": [10**6] * 2, "one": 1, "far": 10**12, "near": 10**5, "back": [-1]}
    message = refusal(small_model(f"(float[1,2,4,4] x) => (y) {{ {body} }}", **weights), tmp_path)
    assert expected in message and message.splitlines()[-2].endswith("(at y)")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Relu(z)", "nothing defines it"),
        ("a = Relu(y) y = Relu(a)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "defined twice"),
    ],
)
def test_a_broken_graph(body, expected, tmp_path):
    assert expected in refusal(small_model(f"(float[2] x) => (y) {{ {body} }}"), tmp_path, error=InvalidArgumentError)


def test_the_broadcasting_of_old_opsets_is_refused(tmp_path):
    text = "(float[3,3] x) => (y) { a = PRelu(x, w) y = Add<broadcast=1, axis=0>(a, w) }"
    message = refusal(small_model(text, 6, w=np.ones(3, np.float32)), tmp_path)
    assert "from opset 7" in message and "'broadcast' is not supported" in message


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (None, "'x' has the dynamic shape ('N', 3, 'H'); set it with shapes"),
        ({"input": (1, 3, 4)}, "'input'; expected one of the model's inputs: 'x'"),
        ({"x": (1, 3)}, "expected ('N', 3, 'H')"),
        ({"x": (1, 4, 4)}, "expected ('N', 3, 'H')"),
        ({"x": (1, 3, -1)}, "positive whole numbers"),
        ({"x": "1x3x4"}, "positive whole numbers"),
        ({"x": (2**40, 3, 2**40)}, "too large"),
        ((1, 3, 4), "a mapping"),
    ],
)
def test_wrong_shapes(shapes, expected, tmp_path):
    model = small_model("(float[N,3,H] x) => (y) { y = Relu(x) }")
    assert expected in refusal(model, tmp_path, shapes, InvalidArgumentError)


def test_what_is_not_a_model(tmp_path):
    with pytest.raises(InvalidArgumentError, match="does not exist"):
        read_onnx(tmp_path / "model.onnx")
    with pytest.raises(InvalidArgumentError, match="is not a file"):
        read_onnx(tmp_path)
    with pytest.raises(InvalidArgumentError, match="the path of"):
        read_onnx(None)
    whole = small_model("(float[2,3] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS).SerializeToString()
    foreign = b"version https://git-lfs.github.com/spec/v1\n", b"PK\3\4" + bytes(60), b"\x93NUMPY", b"{}"
    for data in (*foreign, *(whole[:length] for length in range(len(whole)))):
        (tmp_path / "model.onnx").write_bytes(data)
        with pytest.raises(InvalidArgumentError, match="not an ONNX model, or is truncated"):
            read_onnx(tmp_path / "model.onnx")


def test_damage_raises_only_our_errors(tmp_path):
    whole, rng, refused = network("tiny_detector").SerializeToString(), np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.choice([rng.integers(20), rng.integers(256)])
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            read_onnx(tmp_path / "model.onnx")
        except InvalidArgumentError:
            refused += 1
    assert refused > 20


def with_external_weights(folder, **entries):
    model = small_model("(float[2,3] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS)
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_weights_are_read_from_the_models_folder(tmp_path, monkeypatch):
    with_external_weights(tmp_path / "net", location="data/link", offset=8)
    (tmp_path / "net" / "data").mkdir()
    (tmp_path / "net" / "data" / "link").symlink_to("../w.bin")
    (tmp_path / "net" / "w.bin").write_bytes(bytes(8) + WEIGHTS.tobytes() + bytes(4))
    (tmp_path / "alias").symlink_to("net")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(read_onnx("alias/model.onnx").nodes[0].inputs["b"].data, WEIGHTS)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"location": "gone.bin"}, "'gone.bin', with the weights 'w', is missing"),
        ({}, "is missing"),
        ({"location": "loop"}, "is missing"),
        ({"location": "w.bin", "offset": 4}, "is truncated"),
        ({"location": "w.bin", "length": 10**15}, "is truncated"),
        ({"location": "w.bin", "length": 8}, "do not fit their shape"),
        ({"location": "w.bin", "offset": -1}, "not a number of bytes"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "{}/outside.bin"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "up/outside.bin"}, "outside the model's folder"),
    ],
)
def test_external_weights_that_cannot_be_had(entries, expected, tmp_path):
    path = with_external_weights(tmp_path / "net", **{k: str(v).format(tmp_path) for k, v in entries.items()})
    for file in tmp_path / "outside.bin", tmp_path / "net" / "w.bin":
        file.write_bytes(WEIGHTS.tobytes())
    for name, target in {"link": "../outside.bin", "up": "..", "loop": "loop"}.items():
        (tmp_path / "net" / name).symlink_to(target)
    with pytest.raises(InvalidArgumentError, match=expected):
        read_onnx(path)


def test_external_weights_in_a_cache_of_blobs(tmp_path):
    blob = with_external_weights(tmp_path / "blobs", location="model.onnx_data")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/model.onnx")
    (blob.parent / "deeper").mkdir()

    def read_with_data_at(target):
        (tmp_path / target).write_bytes(WEIGHTS.tobytes())
        (snapshot / "model.onnx_data").unlink(missing_ok=True)
        (snapshot / "model.onnx_data").symlink_to(f"../../{target}")
        return read_onnx(snapshot / "model.onnx").nodes[0].inputs["b"].data

    np.testing.assert_array_equal(read_with_data_at("blobs/5e1f"), WEIGHTS)
    for elsewhere in ("token", "snapshots/other", "blobs/deeper/5e1f"):
        with pytest.raises(InvalidArgumentError, match="outside the model's folder"):
            read_with_data_at(elsewhere)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(KernwrightError, match=r"pip install 'kernwright\[onnx\]'"):
        read_onnx("model.onnx")


def test_onnx_loads_only_when_used():
    script = "import sys, kernwright.graph.onnx_import; print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
