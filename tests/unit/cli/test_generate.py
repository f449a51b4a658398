import json
import os
import sys

import pytest

from kernwright import TensorSpec, constant, describe, ops
from kernwright.algorithms.variants import Variants
from kernwright.core.records import Record
from kernwright.operators import REGISTRY
from kernwright.store.database import Database
from tests.commands import SCALE_OPERATOR, call, device_file, run
from tests.examples import CPU, GLES, GPU

REORG = "reorg --x 1x4x8x8 --stride 2"
X = TensorSpec((1, 4, 8, 8))


@pytest.fixture(autouse=True)
def described_devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    device_file(tmp_path / "d.json", GPU, GLES, CPU)


def generate(line, status=0):
    return run(f"generate {line} --device d.json", status)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("float16", "f16"), ("F32", "f32"), ("u8", "uint8"), ("s16", "int16"), ("int64", "int64")),
        *(("qasymm8", "uint8"), ("qasymm8_signed", "int8"), ("qs8", "int8"), ("qs16", "int16")),
    ],
)
def test_dtype_names(name, dtype):
    assert (
        describe(ops.reorg, TensorSpec(X.shape, dtype), stride=2).config_id
        in generate(f"{REORG} --dtype {name}").stderr
    )


def quantized_call():
    tensors = TensorSpec((1, 2, 8, 8), "s8"), TensorSpec((2, 1, 3, 3), "s8"), TensorSpec(2, "s32")
    scales = {"input_quant": (0.5, -3), "weight_quant": ((0.1, 0.2), 0), "output_quant": (2, -128)}
    return describe(ops.depthwise_conv2d, *tensors, padding="same", activation=("clamp", -1, 6), **scales)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (
            "depthwise_conv2d --x 1x2x8x8 --weights 2x1x3x3 --bias 2 --dtype s8 --padding SAME --activation clamp,-1,6 "
            "--input-quant 0.5,-3 --weight_quant [0.1,0.2],0 --output-quant '(2, -128)'",
            quantized_call(),
        ),
        (
            "gemm --a 4x8 --b 2x8 --trans-b --alpha -0.5 --trans_a false --constant b",
            describe(ops.gemm, TensorSpec((4, 8)), constant(TensorSpec((2, 8))), trans_b=True, alpha=-0.5),
        ),
        (
            "lrn --x 1x4x8x8 --no-scaled --kind in_map_2d --layout nhwc",
            describe(ops.lrn, X, scaled=False, kind="in_map_2d", layout="NHWC"),
        ),
        (
            "--dtype s8 space-to-batch --x 1,4,8,8 --block 2x4 --padding [[1,1],[0,4]] --zero-point -128",
            describe(
                ops.space_to_batch, TensorSpec(X.shape, "s8"), block=(2, 4), padding=(1, 1, 0, 4), zero_point=-128
            ),
        ),
    ],
)
def test_options_spell_the_same_call_as_python(line, problem):
    result, variants = generate(line), Variants(problem, GPU)
    assert result.stderr.startswith(f"{problem.config_id} on {GPU.name}, ")
    assert result.stdout == "\n".join(variants.plan(variants.default).sources.values())


@pytest.mark.parametrize(
    "config",
    [
        "--config algorithm=packed --config rows=2",
        "--config algorithm=packed,rows=2",
        "--config 'packed rows = 2'",
        """--config '{"algorithm": "packed", "rows": 2}'""",
    ],
)
def test_config_spellings(config):
    verdict = generate(f"gemm --a 8x8 --b 8x8 {config}").stderr
    assert "explicit: packed" in verdict and "rows=2" in verdict


@pytest.mark.parametrize(("command", "more"), [("generate", ""), ("export", "-o out")])
def test_the_record_of_a_device_that_is_not_attached_is_used(tmp_path, command, more):
    problem = describe(ops.reorg, X, stride=2)
    variants = Variants(problem, GPU)
    config = variants.configs()[-1]
    plan = variants.plan(config)
    Database().add(problem, GPU, Record(problem.config_id, GPU.key, GPU.driver, config, plan.hash, 1.0, 2.0, 5))
    result = run(f"{command} --device d.json {more} {REORG}")
    assert ", tuned: " in result.stderr
    assert ((tmp_path / "out/reorg.cl").read_text() if more else result.stdout) == plan.sources["reorg"]


def test_a_device_file_gives_the_language_and_the_suffix(tmp_path):
    assert run(f"generate {REORG} --device d.json:1 -o a/b").stdout == "a/b/reorg.comp\n"
    assert (tmp_path / "a/b/reorg.comp").read_text().startswith("#version 310 es")
    assert run(f"generate {REORG} --device d.json:gles").stdout == (tmp_path / "a/b/reorg.comp").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_device_file_from_a_windows_shell(tmp_path, encoding):
    (tmp_path / "one.JSON").write_bytes(json.dumps(CPU.to_json(), indent=2).replace("\n", "\r\n").encode(encoding))
    assert CPU.name in run(f"generate {REORG} --device one.JSON").stderr


def test_a_described_device_needs_no_driver_and_no_tuner():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['pyopencl', 'OpenGL', 'optuna', 'distributed', 'matplotlib']))\n"
        "from kernwright.cli import main; main()"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = call(sys.executable, "-c", script, *f"export {REORG} --device d.json -o out".split(), env=environment)
    assert "Makefile" in done.stdout


def test_a_custom_operator_whose_argument_is_named_like_an_option(tmp_path):
    (tmp_path / "own.py").write_text(SCALE_OPERATOR, encoding="utf-8")
    assert "= -3 * x[" in generate("own.py:scale --x 64 --name 1 --factor -3").stdout
    run("export own.py:scale --x 64 --arg-name 1 --name mine --device d.json -o out")
    assert (tmp_path / "out/mine.h").exists()
    assert "--x 4096 --arg-name 4096 -o out" in run("export own.py:scale --help").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Missing argument 'OPERATOR'"),
        ("pool", "the operator is 'pool'"),
        ("model.onnx", "generate takes one operator"),
        ("missing.py:op", "missing.py cannot be read"),
        ("reorg --x 1x4x8x8", "Missing option '--stride'"),
        ("reorg --x 1x4x8xq --stride 2", "the shape of x"),
        ("reorg --x 1x4x8x8 --stride -2", "stride is -2"),
        ("reorg --x 1000x1000x1000x1000 --stride 2", "too large"),
        (f"{REORG} --dtype f33", "dtype is 'f33'"),
        (f"{REORG} --constant w", "constant is 'w'"),
        (f"{REORG} --config vector_width=3", "vector_width is 3"),
        (f"{REORG} --config width=4", "a knob of config is 'width'"),
        (f"{REORG} --config vector_width", "KNOB=VALUE"),
        (f"{REORG} --config {{", "a JSON object"),
        (f"{REORG} -o d.json", "is a file"),
    ],
)
def test_usage_errors_exit_with_2(line, message):
    result = generate(line, status=2)
    assert message in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (None, "", "No such file"),
        ("{", "", "as `kernwright devices --json` prints it"),
        ("[]", "", "the 0 devices"),
        ("[4]", "", "the device is 4"),
        ("[{}]", "", "the device's api"),
        ("[{}]", ":1", "the 1 devices"),
    ],
)
def test_bad_device_files(tmp_path, content, suffix, message):
    if content is not None:
        (tmp_path / "bad.json").write_text(content)
    assert message in run(f"generate {REORG} --device bad.json{suffix}", status=2).stderr


def test_a_folder_that_cannot_be_made_exits_with_1():
    assert "d.json/out: Not a directory" in generate(f"{REORG} -o d.json/out", status=1).stderr


def test_ops_lists_the_registry():
    assert [op["name"] for op in json.loads(run("ops --json").stdout)] == list(REGISTRY)
    lines = run("ops").stdout.splitlines()
    assert [line.split()[0] for line in lines[2:]] == list(REGISTRY)
    assert lines == [line.rstrip() for line in lines]
