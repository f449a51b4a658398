"""8-bit products on matrix units. Without an NVIDIA GPU, the PTX instructions are emulated."""

import random
from dataclasses import replace

import pytest

from kernwright import TensorSpec, constant, describe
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


def check_ptx(device, problem, algorithm, others=0):
    is_real = device.info.has(Feature.PTX_WGMMA if algorithm == "warp_groups" else Feature.PTX_MMA)
    if not is_real and (device.info.api, device.info.kind) != ("opencl", "cpu"):
        pytest.skip("the emulation needs OpenCL on a CPU")
    described = replace(as_gpu(device.info), features=HOPPER.features, compute_units=1)
    variants = Variants(problem, device.info if is_real else described)
    for config in configs_of(variants, algorithm, others):
        check(device, problem, variants.plan(config) if is_real else emulated(variants.plan(config)))


@each_product
@pytest.mark.parametrize("algorithm", ["tensor_cores", "warp_groups"])
@pytest.mark.thorough
def test_ptx(device, algorithm, name):
    check_ptx(device, PRODUCTS[name], algorithm, int(DEPTH))


@pytest.mark.slow
def test_the_emulation_of_warp_groups_agrees_with_the_f16_kernel_that_hardware_has_run(device):
    problem = describe("gemm", TensorSpec((70, 200), "f16"), TensorSpec((40, 200), "f16"), trans_b=True)
    check_ptx(device, problem, "warp_groups")


@pytest.mark.parametrize("name", PRODUCTS)
def test_cooperative_matrices(device, name):
    variants = Variants(PRODUCTS[name], gpu_with(Feature.COOPERATIVE_MATRIX, device))
    if not any("int8" in shape for shape in device.info.matrix_shapes):
        pytest.skip("the device multiplies no 8-bit matrices")
    for config in configs_of(variants, "matrices", 1):
        check(device, PRODUCTS[name], variants.plan(config))


@pytest.mark.parametrize("problem", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize(
    ("info", "algorithms"), [(HOPPER, {"tensor_cores", "warp_groups"}), (_VULKAN, {"matrices"})], ids=["ptx", "vulkan"]
)
def test_what_no_gpu_has_run_is_searched_but_is_no_default(problem, info, algorithms):
    variants = Variants(problem, info)
    assert variants.default[ALGORITHM] not in algorithms
    assert "dot" not in variants.default
    assert algorithms <= {own[ALGORITHM] for own in variants.starting_points()}
