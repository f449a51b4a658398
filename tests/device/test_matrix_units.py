"""The algorithms for matrix units. Those that need a certain GPU are skipped without it."""

import random
from dataclasses import replace

import pytest

from kernwright import TensorSpec, constant, describe
from kernwright.algorithms.matmul.method import ByMethod
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.backends.opencl.ptx import for_sm_90a
from kernwright.core.device_info import Feature
from kernwright.operators import conv2d
from kernwright.operators.common.windows import Window
from kernwright.operators.paired_pixels import PairedPixels
from tests.commands import device_file, make, run
from tests.device.test_features import check
from tests.examples import GPU

HOPPER = replace(GPU, features=(*GPU.features, "ptx_mma", "ptx_wgmma"))


def gemm(m, n, k, prepared=False, **transposes):
    a, b = (k, m) if transposes.get("trans_a") else (m, k), (n, k) if transposes.get("trans_b") else (k, n)
    weights = TensorSpec(b, "f16")
    return describe("gemm", TensorSpec(a, "f16"), constant(weights) if prepared else weights, **transposes)


def conv(size, channels, kernel, **params):
    x, weights = TensorSpec((2, size, size + 1, channels), "f16"), TensorSpec((24, *kernel, channels), "f16")
    return describe("conv2d", x, constant(weights), TensorSpec(24), layout="NHWC", activation="relu", **params)


PRODUCTS = [
    gemm(300, 264, 200),
    gemm(129, 65, 127, prepared=True),
    gemm(70, 50, 1504, prepared=True),
    gemm(257, 136, 72, trans_a=True),
    gemm(40000, 72, 330, trans_b=True),
    conv(15, 24, (3, 3), stride=2, padding=1),
]


@pytest.mark.parametrize("problem", PRODUCTS, ids=lambda problem: problem.config_id)
def test_warp_groups_give_the_right_sums(device, problem):
    if not device.info.has(Feature.PTX_WGMMA):
        pytest.skip("needs a Hopper GPU")
    variants = Variants(problem, device.info)
    configs = [config for config in variants.configs() if config[ALGORITHM] == "warp_groups"]
    for config in (configs[0], *random.Random(0).choices(configs, k=4)):
        check(device, problem, variants.plan(config))


@pytest.mark.parametrize("problem", [*PRODUCTS, conv(64, 3, (7, 7), stride=2)], ids=lambda problem: problem.config_id)
def test_warp_groups_are_the_default_and_fit_in_local_memory(problem):
    variants = Variants(problem, HOPPER)
    assert variants.default[ALGORITHM].endswith("warp_groups")
    assert not Variants(problem, GPU).default[ALGORITHM].endswith("warp_groups")
    configs = [config for config in variants.configs() if config[ALGORITHM].endswith("warp_groups")]
    largest = max(configs, key=lambda own: own["stages"] * (own["rows"] * own["warp_groups"] + own["columns"]))
    source = "".join(variants.plan(largest).sources.values())
    assert int(source.partition(".b8 stages[")[2].partition("]")[0]) <= 227 << 10


@pytest.mark.parametrize(("depth", "splits"), [(1536, 1), (1540, 2)])
def test_a_long_f32_sum_on_tensor_cores_is_split(depth, splits):
    variants = Variants(describe("gemm", TensorSpec((512, depth)), TensorSpec((64, depth)), trans_b=True), HOPPER)
    assert (variants.default[ALGORITHM] == "tensor_cores") == (splits == 1)
    assert min(own["splits"] for own in variants.configs() if own[ALGORITHM] == "tensor_cores") == splits


def test_the_second_build_names_the_target_and_opens_the_comments():
    ptx = b".target sm_90, texmode_independent\n// a note\n//sm_90a wgmma.fence;\n"
    assert for_sm_90a(ptx) == b".target sm_90a, texmode_independent\n// a note\nwgmma.fence;\n"


def test_an_export_carries_the_second_build(tmp_path):
    board = device_file(tmp_path / "board.json", HOPPER)
    run(f"export gemm --a 512x512 --b 512x512 --dtype f16 --device {board} -o {tmp_path / 'out'}")
    kernels = (tmp_path / "out" / "gemm.c").read_text().partition("The plan ====")[2]
    assert "//sm_90a " in kernels
    make(tmp_path / "out")


@pytest.mark.parametrize(
    "problem",
    [
        conv(17, 3, (7, 7), stride=2, padding=3),
        conv(9, 4, (3, 2), padding=(0, 1, 2, 0), dilation=(2, 1)),
        conv(12, 1, (4, 4), stride=(4, 3)),
    ],
    ids=lambda problem: problem.config_id,
)
def test_paired_pixels_give_the_convolution(device, problem):
    """With plain tiles in the place of the matrix units, so that any device runs it."""
    algorithm = ByMethod("direct", PairedPixels(RegisterTiles(), Window.of(problem)), conv2d._product(problem))
    check(device, problem, algorithm.plan(problem, device.info, algorithm.space(problem, device.info).nearest()))
