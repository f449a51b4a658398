"""Exports are built with every warning as an error, run, and compared with the reference."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from kernwright import TensorSpec, constant, describe, ops
from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import Feature
from kernwright.export.folder import write_export
from kernwright.export.package import Package, Variant
from kernwright.operators import REGISTRY
from tests.commands import SCALE_OPERATOR, call, device_file, make, run
from tests.device.export.reader_v1 import run_manifest
from tests.examples import as_gpu


@pytest.fixture
def folder(device, tmp_path, monkeypatch):
    if device.info.api != "opencl":
        pytest.skip("these configs are OpenCL's")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "with space"


def run_demo(folder, inputs):
    make(folder)
    paths = [folder / f"{position}.bin" for position in range(len(inputs))]
    for path, values in zip(paths, inputs, strict=True):
        values.tofile(path)
    done = call(folder / "demo", *paths, folder / "out.bin", status=None)
    if "no OpenCL device was found" in done.stderr:
        pytest.skip("the only OpenCL driver here is the one inside Python")
    assert done.returncode == 0, done.stderr
    return (folder / "out.bin").read_bytes()


def compare(problem, got, inputs):
    exact = problem.op.reference(problem, inputs).astype(np.float64)
    bound = problem.op.tolerance(problem) * (np.abs(exact) + np.abs(exact).max(initial=0) / 2)
    assert np.all(np.abs(got.reshape(exact.shape) - exact) <= bound)


def check_export(folder, line, problem):
    run(f"export {line} -o '{folder}'")
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["about"]["config_id"] == problem.config_id
    inputs = problem.op.tuning_inputs(problem, np.random.default_rng(0))
    got = run_demo(folder, [inputs[name] for name in problem.inputs])
    compare(problem, np.frombuffer(got, problem.output.dtype), inputs)
    assert (folder / f"lib{manifest['name']}.a").exists()
    return manifest


def test_kernels_that_read_textures(device, folder):
    """One image is of the caller's buffer, and one of a packed copy. An old reader gets a plan without any."""
    if not device.info.has(Feature.TEXEL_BUFFERS):
        pytest.skip("this device has no images")
    described = device_file(folder.parent / "gpu.json", as_gpu(device.info))
    line = f"gemm --a 12x16 --b 16x20 --dtype f16 --device {described}"
    problem = describe(ops.gemm, TensorSpec((12, 16), "f16"), TensorSpec((16, 20), "f16"))
    manifest = check_export(folder, f"{line} --config algorithm=packed_b --config texture=both", problem)
    assert [own["kind"] for own in manifest["extended"]["launches"][-1]["arguments"]].count("texels") == 2
    inputs = problem.op.tuning_inputs(problem, np.random.default_rng(0))
    compare(problem, run_manifest(folder, inputs.values())[0], inputs)


DEPTHWISE = "depthwise_conv2d --x 2x5x9x11 --weights 5x1x3x3 --bias 5 --padding 1 --activation relu6"


def depthwise(dtype, bias_dtype, **more):
    tensors = TensorSpec((2, 5, 9, 11), dtype), TensorSpec((5, 1, 3, 3), dtype), TensorSpec(5, bias_dtype)
    return describe(ops.depthwise_conv2d, *tensors, padding=1, activation="relu6", **more)


def test_depthwise_with_the_drivers_local_size(folder):
    manifest = check_export(folder, f"{DEPTHWISE} --config local_size=0", depthwise("f32", "f32"))
    assert manifest["launches"][0]["local"] is None


def test_depthwise_quantized_per_channel(folder):
    scales = {
        "input_quant": (0.02, -3),
        "weight_quant": ([0.01, 0.002, 0.004, 0.02, 0.007], 0),
        "output_quant": (0.03, -100),
    }
    line = " ".join([DEPTHWISE, "--dtype s8", *(f"--{name} '{value}'" for name, value in scales.items())])
    manifest = check_export(folder, line, depthwise("s8", "s32", **scales))
    assert "table" in [buffer["role"] for buffer in manifest["buffers"]]


@pytest.mark.parametrize("described", [False, True])
def test_packed_gemm(folder, device, described):
    line = "gemm --a 13x21 --b 21x19 --c 19 --constant b --config algorithm=packed --name dense_1"
    if described:
        line += f" --device {device_file(folder.parent / 'gpu.json', as_gpu(device.info))}"
    problem = describe(ops.gemm, TensorSpec((13, 21)), constant(TensorSpec((21, 19))), TensorSpec(19))
    manifest = check_export(folder, line, problem)
    assert {"scratch", "prepared"} <= {buffer["role"] for buffer in manifest["buffers"]}


def test_an_empty_output(folder):
    check_export(folder, "reorg --x 0x4x4x4 --stride 2", describe(ops.reorg, TensorSpec((0, 4, 4, 4)), stride=2))


def test_empty_inputs(folder):
    problem = describe(ops.gemm, TensorSpec((3, 0)), TensorSpec((0, 2)), TensorSpec(2))
    check_export(folder, "gemm --a 3x0 --b 0x2 --c 2", problem)


def test_a_custom_operator_with_awkward_text(folder):
    (folder.parent / "own.py").write_text(SCALE_OPERATOR, encoding="utf-8")
    run(f"export own.py:scale --x 64 --arg-name 1 --factor 3 -o '{folder}'")
    x = np.arange(64, dtype=np.float32)
    assert run_demo(folder, [x, np.ones(1, np.float32)]) == (3 * x + 1).tobytes()


def test_a_plan_for_a_reversed_view(folder, device):
    memory = np.random.default_rng(0).random((6, 5), np.float32)
    problem = describe(ops.interleave4x4, TensorSpec((6, 5), "f32", (-5, 1), 4))
    variants = Variants(problem, device.info)
    write_export(Package("view", (Variant(variants.plan(variants.default), device.info),)), folder)
    compare(problem, np.frombuffer(run_demo(folder, [memory]), np.float32), {"a": memory[::-1]})


@pytest.mark.slow
@pytest.mark.parametrize("op", REGISTRY.values(), ids=REGISTRY)
def test_every_algorithm_of_every_operator(folder, device, op):
    problem = op.problem(**op.example(random.Random(0).choice))
    problem = replace(problem, constants=tuple(name for name in op.packable if name in problem.inputs))
    variants, inputs = Variants(problem, device.info), op.tuning_inputs(problem, np.random.default_rng(0))
    for config in variants.starting_points():
        write_export(Package("layer", (Variant(variants.plan(config), device.info),)), folder)
        got = run_demo(folder, [inputs[name] for name in problem.inputs])
        if op.tolerance(problem):
            compare(problem, np.frombuffer(got, problem.output.dtype), inputs)
        else:
            assert got == op.reference(problem, inputs).tobytes()
