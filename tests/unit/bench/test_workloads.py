import math
from collections import Counter
from pathlib import Path

import pytest

from kernwright import InvalidArgumentError, TensorSpec, constant, describe, ops
from kernwright.bench.workloads import built_in_workloads, load_layers, load_workload
from tests.commands import SCALE_OPERATOR

SAMPLE = Path(__file__).with_name("workload_v1.toml")
REORG = '[[layer]]\nop = "reorg"\nx = "1x4x4x4"\nstride = 2\n'


def half(*shape):
    return TensorSpec(shape, "f16")


def sample_problems(n):
    options = {"stride": (2, 1), "padding": "same", "activation": ("clamp", -1, 1), "layout": "NHWC"}
    block = describe(ops.depthwise_conv2d, half(n, 8, 9, 4), half(1, 3, 3, 4), half(4), **options)
    moved = describe(ops.batch_to_space, TensorSpec((4 * n, 3, 5, 6), "u8"), block=2)
    return [block, block, moved, describe(ops.gemm, half(n, 16), constant(half(16, 8)), TensorSpec(8))]


def test_version_1_loads():
    assert load_workload(SAMPLE, [1, 8, 8]) == [*sample_problems(1), *sample_problems(8)]
    assert [layer.name for layer in load_layers(SAMPLE)] == ["block", "2 batch_to_space", "3 gemm"]


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "w.toml").write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_workload(tmp_path / "w.toml") == sample_problems(1)


def test_a_name_may_be_any_line_of_text(tmp_path):
    name = "couche\N{NO-BREAK SPACE}1\N{ZERO WIDTH JOINER}"
    (tmp_path / "w.toml").write_text(f'{REORG}name = "{name}"', encoding="utf-8")
    assert load_layers(tmp_path / "w.toml")[0].name == name


def test_dtype_and_layout_convert():
    block, moved, _ = (layer.problem for layer in load_layers(SAMPLE, dtype="f32", layout="nchw"))
    assert [block.inputs["x"], block.inputs["weights"]] == [TensorSpec((1, 4, 8, 9)), TensorSpec((4, 1, 3, 3))]
    assert moved.first_input == TensorSpec((4, 3, 5, 6), "u8")
    assert load_layers(SAMPLE, layout="nhwc")[1].problem.first_input.shape == (4, 5, 6, 3)


@pytest.mark.parametrize("name", built_in_workloads())
def test_built_in_workloads_scale_and_convert(name):
    for one, other in zip(load_workload(name), load_workload(name, [8]), strict=True):
        assert other.output.shape == (8 * one.output.shape[0], *one.output.shape[1:])
    for nchw, nhwc in zip(load_layers(name), load_layers(name, dtype="f16", layout="nhwc"), strict=True):
        n, c, *image = nchw.problem.output.shape
        assert nhwc.problem.output == half(n, *image, c)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("mobilenet_v1", {"depthwise_conv2d": 13, "gemm": 1}),
        ("mobilenet_v2", {"depthwise_conv2d": 17, "gemm": 1}),
        ("alexnet", {"lrn": 2, "gemm": 3}),
        ("resnet18", {"conv2d": 20, "gemm": 1}),
        ("yolov2", {"batch_norm": 22, "reorg": 1}),
        ("deeplab_v3", {"depthwise_conv2d": 17, "space_to_batch": 10, "batch_to_space": 10, "batch_norm": 10}),
        (
            Path(__file__).parents[3] / "examples/quickstart.toml",
            {"depthwise_conv2d": 1, "lrn": 1, "reorg": 1, "gemm": 1},
        ),
    ],
)
def test_networks_have_all_their_layers(name, counts):
    assert Counter(problem.op.name for problem in load_workload(name)) == counts


def test_resnet18_has_its_known_number_of_multiplications():
    products = (p.output.size * math.prod([*p.inputs.values()][1].shape[1:]) for p in load_workload("resnet18"))
    assert round(sum(products) / 1e6) == 1814


def test_the_steps_of_a_dilated_layer_fit_together():
    problems = [layer.problem for layer in load_layers("deeplab_v3")]
    starts = [at for at, problem in enumerate(problems) if problem.op.name == "space_to_batch"]
    assert len(starts) == 3
    for steps in (problems[at : at + 4] for at in starts):
        assert [step.output for step in steps] == [step.first_input for step in (*steps[1:], steps[0])]


def test_a_custom_operator_is_found_beside_the_file(tmp_path):
    (tmp_path / "own.py").write_text(SCALE_OPERATOR, encoding="utf-8")
    (tmp_path / "w.toml").write_text('[[layer]]\nop = "own.py:scale"\nx = "N"\narg_name = 1')
    assert load_workload(tmp_path / "w.toml", [64])[0].output.shape == (64,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "layer is None"),
        ("[layer]\nop = 1", r"headed \[\[layer\]\]"),
        ("x = ", "not a TOML file.*"),
        ("a = " + "[" * 5000, "not a TOML file"),
        ("#" * (5 << 20), "at most 4 MiB"),
        ("version = 2\nnew = 1", "version is 2"),
        ("dtpye = 'f16'\n" + REORG, "a key is 'dtpye'"),
        ("[[layer]]\nx = 1", "layer 1: op is None"),
        ("[[layer]]\nop = 'pool'", "layer 1: the operator is 'pool'"),
        (REORG + REORG + "name = 'second'\nstrid = 2", r"layer 2 \(second\): a key is 'strid'; expected .*stride"),
        (REORG.replace("stride = 2", ""), "layer 1: .*stride"),
        (REORG.replace("2", "3"), "layer 1: stride is 3"),
        (REORG.replace("2", "2020-01-01"), "layer 1: stride is"),
        (REORG.replace("4x4x4", "4xFx4"), "layer 1: the shape of x"),
        (REORG + "count = 0", "layer 1: count is 0"),
        (REORG + "count = 1_000_000_000", "layer 1: count is"),
        (REORG + "constant = 'w'", "layer 1: constant is 'w'"),
        (REORG + "dtype = 4", "layer 1: dtype is 4"),
        (REORG + "dtype = {a = 1}", "layer 1: dtype is"),
        (REORG + "name = 4", "layer 1: name is 4"),
    ],
    ids=lambda text: text[-30:],
)
def test_errors_name_the_file_the_layer_and_the_key(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InvalidArgumentError, match=f"bad.toml: .*{message}"):
        load_workload(tmp_path / "bad.toml")


def test_a_batch_that_would_change_nothing_is_refused(tmp_path):
    (tmp_path / "w.toml").write_text(REORG)
    with pytest.raises(InvalidArgumentError, match="no shape says where the batch goes"):
        load_workload(tmp_path / "w.toml", [8])
