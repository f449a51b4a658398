"""8-bit and f32 products on matrix units, and 8-bit dot products. Without an NVIDIA GPU, the PTX is emulated."""

import random
from dataclasses import replace

import numpy as np
import pytest

from kernwright import TensorSpec, constant, describe, prepare
from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.core.device_info import Feature
from tests.device.test_features import check, gpu_with
from tests.device.test_matrix_units import HOPPER
from tests.examples import DEPTH, GLES, as_gpu
from tests.ptx_emulation import emulated

_TO_BYTES = {"output_quant": (40, 9), "rounding": "onnx"}
_VULKAN = replace(
    GLES,
    api="vulkan",
    features=(*GLES.features, "cooperative_matrix", "integer_dot_product"),
    subgroup_size=32,
    matrix_shapes=("16x16x32:int8,int8,int32", "16x16x32:uint8,uint8,uint32"),
)


def gemm(m, n, k, types, zeros=(0, 0), trans_b=False, **more):
    a, b = types.split()
    quants = {"a_quant": (0.1, zeros[0]), "b_quant": (0.1, zeros[1])}
    weights = TensorSpec((n, k) if trans_b else (k, n), b)
    return describe("gemm", TensorSpec((m, k), a), weights, trans_b=trans_b, **quants, **more)


def conv(channels, kernel, types, weight_zero=0, **params):
    x, weights = types.split()
    tensors = TensorSpec((2, 7, 9, channels), x), constant(TensorSpec((24, kernel, kernel, channels), weights))
    quants = {"input_quant": (0.1, 77), "weight_quant": (0.1, weight_zero), **_TO_BYTES}
    return describe("conv2d", *tensors, TensorSpec(24, "s32"), padding=kernel // 2, layout="NHWC", **quants, **params)


PRODUCTS = {
    "padded image": conv(48, 3, "u8 s8", stride=2),
    "aligned": gemm(70, 40, 400, "s8 s8", trans_b=True),
    "ragged": gemm(33, 21, 150, "u8 u8", (5, 130), **_TO_BYTES),
    "signed by unsigned": gemm(20, 9, 1100, "s8 u8", (-3, 0)),
    "few channels": conv(3, 7, "u8 s8", 4, stride=2),
}
_QUICK = "padded image"
each_product = pytest.mark.parametrize(
    "name", [name if name == _QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PRODUCTS]
)


def configs_of(variants, algorithm, others=0):
    """Each guess of the algorithm and of its paired form, and some other configs."""
    every = [own for own in variants.configs() if own[ALGORITHM].endswith(algorithm)] if others else []
    guesses = [own for own in variants.starting_points() if own[ALGORITHM].endswith(algorithm)]
    assert guesses
    return guesses + random.Random(0).sample(every, min(others, len(every)))


def ptx_plans(device, problem, algorithm, others=0, wanted=None):
    """Each as it is written, and as this device can run it."""
    is_real = device.info.has(Feature.PTX_WGMMA if algorithm == "warp_groups" else Feature.PTX_MMA)
    if not is_real and (device.info.api != "opencl" or not (device.info.kind == "cpu" or "Oclgrind" in device.name)):
        pytest.skip("the emulation needs OpenCL on a CPU")
    described = replace(as_gpu(device.info), features=HOPPER.features, compute_units=1)
    variants = Variants(problem, device.info if is_real else described)
    configs = (
        [variants.completed({ALGORITHM: algorithm, **wanted})] if wanted else configs_of(variants, algorithm, others)
    )
    return [(plan, plan if is_real else emulated(plan)) for plan in map(variants.plan, configs)]


def check_ptx(device, problem, algorithm, others=0, wanted=None):
    for _, plan in ptx_plans(device, problem, algorithm, others, wanted):
        check(device, problem, plan)


@each_product
@pytest.mark.parametrize("algorithm", ["tensor_cores", "warp_groups"])
@pytest.mark.thorough
def test_ptx(device, algorithm, name):
    check_ptx(device, PRODUCTS[name], algorithm, int(DEPTH))


@pytest.mark.slow
def test_the_emulation_of_warp_groups_agrees_with_the_f16_kernel_that_hardware_has_run(device):
    problem = describe("gemm", TensorSpec((70, 200), "f16"), TensorSpec((40, 200), "f16"), trans_b=True)
    check_ptx(device, problem, "warp_groups")


@pytest.mark.slow
@pytest.mark.parametrize("trans_b", [False, True])
def test_f32_by_three_products(device, trans_b):
    weights = TensorSpec((24, 100) if trans_b else (100, 24))
    check_ptx(device, describe("gemm", TensorSpec((37, 100)), weights, trans_b=trans_b), "tensor_cores", int(DEPTH))


def test_f32_on_tensor_cores_keeps_infinities(device):
    if not device.info.has(Feature.PTX_MMA):
        pytest.skip("needs an NVIDIA GPU")
    a, b = np.ones((16, 32), np.float32), np.ones((32, 16), np.float32)
    a[3, 5] = -np.inf
    kernel = prepare(describe("gemm", a, b), device, {ALGORITHM: "tensor_cores"})
    np.testing.assert_array_equal(kernel(a, b), a @ b)


@pytest.mark.parametrize("name", PRODUCTS)
def test_cooperative_matrices(device, name):
    variants = Variants(PRODUCTS[name], gpu_with(Feature.COOPERATIVE_MATRIX, device))
    if not any("int8" in shape for shape in device.info.matrix_shapes):
        pytest.skip("the device multiplies no 8-bit matrices")
    for config in configs_of(variants, "matrices", 1):
        check(device, PRODUCTS[name], variants.plan(config))


@pytest.mark.parametrize("problem", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize(("info", "algorithm"), [(HOPPER, "warp_groups"), (_VULKAN, "matrices")], ids=["ptx", "vulkan"])
def test_matrix_units_are_the_default(problem, info, algorithm):
    variants = Variants(problem, info)
    assert variants.default[ALGORITHM].endswith(algorithm)
    assert variants.completed({ALGORITHM: "blocks"})["dot"] == 1


@pytest.mark.thorough
def test_a_warp_that_stores_fewer_runs_of_16_bytes_than_it_has_work_items(device):
    problem = gemm(40, 48, 32, "u8 s8", trans_b=True, **_TO_BYTES)
    check_ptx(device, problem, "tensor_cores", wanted={"rows": 16, "columns": 48})


def depthwise(layout, kernel, types, weight_zero, rounding="onnx", scale=0.1, **window):
    (x, weights), planar = types.split(), layout == "NCHW"
    image = TensorSpec((2, 12, 9, 20) if planar else (2, 9, 20, 12), x)
    filters = TensorSpec((12, 1, *kernel) if planar else (1, *kernel, 12), weights)
    quants = {"input_quant": (0.1, 77), "weight_quant": (scale, weight_zero), "output_quant": (9, 9)}
    params = {"layout": layout, "rounding": rounding, "padding": "same", **quants, **window}
    return describe("depthwise_conv2d", image, filters, TensorSpec(12, "s32"), **params)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("kernel", "types", "weight_zero", "params"),
    [
        ((3, 3), "u8 s8", 0, {}),
        pytest.param((3, 3), "u8 u8", 120, {"stride": 2, "rounding": "tflite"}, marks=pytest.mark.thorough),
        pytest.param((3, 3), "s8 s8", 5, {"rounding": "tflite", "scale": 0.5 ** np.arange(12)}, marks=pytest.mark.slow),
        pytest.param((5, 5), "s8 s8", -3, {"stride": (1, 2)}, marks=pytest.mark.slow),
        pytest.param((3, 2), "s8 u8", 200, {"dilation": (2, 3), "padding": (0, 1, 5, 0)}, marks=pytest.mark.slow),
    ],
)
def test_depthwise_dots(device, layout, kernel, types, weight_zero, params):
    problem = depthwise(layout, kernel, types, weight_zero, **params)
    if device.info.has(Feature.INTEGER_DOT_PRODUCT):
        variants = Variants(problem, gpu_with(Feature.INTEGER_DOT_PRODUCT, device))
        for config in configs_of(variants, "dots", int(DEPTH)):
            check(device, problem, variants.plan(config))
    else:
        check_ptx(device, problem, "dots", int(DEPTH))
