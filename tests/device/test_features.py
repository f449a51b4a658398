"""Each optional feature's code on every driver here that has the feature, against the operators' references.

KERNWRIGHT_DEVICE narrows the run to the device that it names. `.ci/run` does so for drivers that have more features.
"""

import itertools
import json
import math
import os
import random
from dataclasses import replace

import numpy as np
import pyopencl.array
import pyopencl.tools
import pytest

import kernwright
from kernwright import TensorSpec, describe, ops
from kernwright.algorithms.features import matrix_shape
from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.core.device_info import Feature
from kernwright.operators import ALL_OPERATORS
from kernwright.runtime.executor import Executor
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier
from tests.back_ends import device_with, in_new_process
from tests.examples import DEPTH, SEED, as_gpu, example_problem

PRODUCTS = ("gemm", "conv2d", "conv_transpose2d")
#: A feature, a knob or an algorithm that uses it, what then shows in a kernel, and the operators that have it.
USES = [
    (
        Feature.HALF_ARITHMETIC,
        "half",
        ("half4 ", "half2 ", "half ", "float16_t ", "f16vec", "mediump"),
        (*PRODUCTS, "depthwise_conv2d"),
    ),
    (
        Feature.SUBGROUP_ARITHMETIC,
        "subgroups",
        ("shuffle_xor", "ShuffleXor", "from_neighbour"),
        ("gemm", "softmax", "layer_norm", "attention"),
    ),
    (Feature.TEXEL_BUFFERS, "texture", ("read_image", "texelFetch"), ("gemm", "conv2d", "depthwise_conv2d")),
    (Feature.COOPERATIVE_MATRIX, "matrices", ("coopMatMulAdd",), (*PRODUCTS, "attention")),
]


@pytest.fixture(params=["chosen"] if os.environ.get("KERNWRIGHT_DEVICE") else ["opencl", "gles", "vulkan"])
def device(request):
    return kernwright.get_device() if request.param == "chosen" else device_with(request.param)


def gpu_with(feature, device):
    if not device.info.has(feature):
        pytest.skip(f"{device.info.key} has no {feature}")
    return as_gpu(device.info) if device.info.kind == "cpu" else device.info


def check(device, problem, plan):
    verifier = Verifier(device, Fixture.of(problem), misaligned=True)
    assert verifier.fault(*verifier.load(plan)) is None, (problem.to_json(), plan.launches[-1].source[:900])


def plans_with(use, marks, op, info):
    """Sampled problems, each with a plan that shows one of the marks. The algorithms take turns."""
    generator, taken = random.Random(SEED), []
    for _ in range(200 * math.ceil(DEPTH)):
        problem = example_problem(op, lambda values: generator.choice(list(values)))
        if use in ("half", "matrices") and not problem.allows_half:
            continue
        variants = Variants(problem, info)
        if configs := [own for own in variants.configs() if use in own or own[ALGORITHM] == use]:
            algorithm = min(sorted({own[ALGORITHM] for own in configs}), key=taken.count)
            plan = variants.plan(generator.choice([own for own in configs if own[ALGORITHM] == algorithm]))
            if any(mark in launch.code for launch in plan.launches for mark in marks):
                taken.append(algorithm)
                yield problem, plan


@pytest.mark.parametrize(
    ("feature", "use", "marks", "name"),
    [pytest.param(*row[:3], name, id=f"{row[1]}-{name}") for row in USES for name in row[3]],
)
@pytest.mark.thorough
def test_kernels_that_use_a_feature_are_right(device, feature, use, marks, name):
    plans = plans_with(use, marks, ALL_OPERATORS[name], gpu_with(feature, device))
    sample = list(itertools.islice(plans, math.ceil(2 * DEPTH)))
    assert sample
    for problem, plan in sample:
        check(device, problem, plan)


@pytest.mark.parametrize(("feature", "dtype"), [(Feature.STORAGE_8BIT, "u8"), (Feature.STORAGE_16BIT, "f16")])
def test_narrow_elements_need_atomics_only_without_narrow_storage(device, feature, dtype):
    info, problem = gpu_with(feature, device), describe(ops.interleave4x4, TensorSpec((5, 7), dtype))
    for own in (info, replace(info, features=tuple(set(info.features) - {feature}))):
        plan = Variants(problem, own).plan(Variants(problem, own).completed({"vector_width": 1}))
        assert ("atomic" in plan.launches[0].code) == (own is not info)
        check(device, problem, plan)


@pytest.mark.parametrize(("length", "mark"), [(1104, "for (int step"), (88, "a_chunk1_0")], ids=["loop", "unrolled"])
def test_cooperative_matrices_over_many_steps(device, length, mark):
    tensors = (TensorSpec(shape, "f16") for shape in ((40, length), (length, 56), (40, 56)))
    problem = describe(ops.gemm, *tensors)
    variants = Variants(problem, replace(gpu_with(Feature.COOPERATIVE_MATRIX, device), profile="nvidia"))
    shape = matrix_shape(device.info)
    tile = {"rows": shape.m, "columns": shape.n, "row_warps": 1, "column_warps": 1, "depth": 2 * shape.k, "splits": 1}
    for stages, slices in (1, 2), (2, 1):
        plan = variants.plan({ALGORITHM: "matrices", "stages": stages, "slices": slices, **tile})
        assert mark in plan.launches[0].code and "held0_0_c" in plan.launches[0].code
        check(device, problem, plan)


def test_half_sums_move_to_floats_before_they_stall(device):
    """In half precision, 2048 + 1 is 2048."""
    info, ones = gpu_with(Feature.HALF_ARITHMETIC, device), np.ones((12, 6000), "f2")
    problem = describe(ops.gemm, ones, ones, trans_b=True, arithmetic="f16")
    variants = Variants(problem, info)
    for guess in (own for own in variants.starting_points() if "half" in own):
        plan = variants.plan(variants.completed({ALGORITHM: guess[ALGORITHM], "half": 1}, {**guess, "splits": 1}))
        arrays = [device.to_device(ones), device.to_device(ones), device.empty((12, 12), "f16")]
        Executor(device, plan).run(arrays)
        np.testing.assert_array_equal(arrays[-1].get(), 6000)


def textured_product(device):
    square = TensorSpec((8, 8))
    variants = Variants(describe(ops.gemm, square, square), gpu_with(Feature.TEXEL_BUFFERS, device))
    return Executor(device, variants.plan(variants.completed({ALGORITHM: "direct", "texture": "both"}))), square


def test_a_texture_follows_its_argument_and_sees_what_earlier_kernels_wrote(device):
    if "Portable Computing Language" in device.info.driver:
        pytest.skip("PoCL loses writes to a buffer that the kernel also has as an image, and a CPU gets no such kernel")
    executor, square = textured_product(device)
    host = np.random.default_rng(0).integers(-2, 3, (4, 8, 8)).astype("f")
    whole = device.to_device(host)
    a, b, c, d = (device.view(whole, square, 256 * at) for at in range(4))
    for arrays in ([a, b, c], [c, a, d], [d, c, b]):
        executor.run(arrays)
    product = host[0] @ host[1]
    np.testing.assert_array_equal(whole.get()[1], product @ host[0] @ product)


def test_fixed_launches_are_right_after_others_have_used_their_program(device):
    (fixed, square), (other, _) = textured_product(device), textured_product(device)
    host = np.random.default_rng(0).integers(-2, 3, (3, 8, 8)).astype("f")
    whole, results = device.to_device(host), [device.empty((8, 8)) for _ in range(2)]
    a, b, c = (device.view(whole, square, 256 * at) for at in range(3))
    fixed.bind([a, b, results[0]])
    replay = device.chain(fixed._launchers, fixed._launchers)
    for is_disturbed in (False, False, True, False):
        results[0].set(np.zeros((8, 8), "f"))
        if is_disturbed:
            other.run([c, a, results[1]])
        replay()
        np.testing.assert_array_equal(results[0].get(), host[0] @ host[1])
    np.testing.assert_array_equal(results[1].get(), host[2] @ host[0])


def test_an_opencl_image_reaches_far_into_a_buffer_and_refuses_shared_virtual_memory(device):
    if device.info.api != "opencl" or "Portable Computing Language" in device.info.driver:
        pytest.skip("it needs OpenCL images that share their buffer's memory")
    (executor, square), y = textured_product(device), device.empty((8, 8))
    host = np.random.default_rng(0).integers(-2, 3, (100, 8, 8)).astype("f")
    whole = device.to_device(host)
    for texture in executor._launchers[0]._textures.values():
        texture._most = 512
    executor.run([device.view(whole, square, 256 * 97), device.view(whole, square, 256), y])
    np.testing.assert_array_equal(y.get(), host[97] @ host[1])

    allocator = pyopencl.tools.SVMAllocator(device.queue.context, 128, queue=device.queue)
    shared = pyopencl.array.to_device(device.queue, host[0], allocator=allocator)
    with pytest.raises(kernwright.UnsupportedError, match="shared virtual memory"):
        executor.run([shared, shared, y])


def test_features_can_be_turned_off():
    code = "import json, kernwright; print(json.dumps(kernwright.get_device('vulkan').info.features))"
    gone = {"half_arithmetic", "texel_buffers"}
    every = device_with("vulkan").info.features
    left = json.loads(in_new_process(code, KERNWRIGHT_DISABLE_FEATURES=",".join(gone)))
    assert left == [feature for feature in every if feature not in gone]
