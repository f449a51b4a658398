"""Models from before and after the opsets that we know, and files that are no ONNX models at all."""

import warnings

import numpy as np
import pytest

from kernwright import InvalidArgumentError, UnsupportedError
from kernwright.graph.onnx_import import read_onnx
from tests.commands import run

onnx = pytest.importorskip("onnx")
NEWEST_OPSET = pytest.importorskip("kernwright.graph.onnx_import.file").NEWEST_OPSET


def parsed(opset, graph):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> net {graph}')


def test_an_old_batch_norm_with_five_outputs_is_training():
    model = parsed(9, "(float[1,2,3] x) => (y) { y, mean, var, a, b = BatchNormalization(x, w, w, w, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f4"), "w"))
    with pytest.raises(UnsupportedError, match="training"):
        read_onnx(model)


def test_only_an_unknown_opset_gets_a_warning():
    graph = "(float[2] x) => (y) { y = Relu(x) }"
    with pytest.warns(UserWarning, match=f"has opset {NEWEST_OPSET + 1}"):
        read_onnx(parsed(NEWEST_OPSET + 1, graph))
    with warnings.catch_warnings(action="error"):
        read_onnx(parsed(NEWEST_OPSET, graph))


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("m.tflite", b"\x1c\0\0\0TFL3", "tf2onnx.convert --tflite"),
        ("m.onnx", b"\x1c\0\0\0TFL3", "tf2onnx.convert --tflite"),
        ("m.PT", b"PK\3\4", "torch.onnx.export"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_another_format_gets_advice(name, content, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidArgumentError, match=advice):
        read_onnx(name)
    for command in (f"tune {name}", f"run {name}", f"report {name}", f"export {name} -o out"):
        assert advice in run(command, 2).stderr
