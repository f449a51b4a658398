"""Products with packed weights on tensor cores. Without an NVIDIA GPU, the PTX is emulated."""

import pytest

from kernwright import TensorSpec, describe
from kernwright.algorithms.variants import ALGORITHM, Variants
from tests.device.test_integer_units import check_ptx
from tests.device.test_matrix_units import HOPPER
from tests.examples import DEPTH


def product(rows, n, k, bits=4, block=32, zero_points=None, dtype="f16", **more):
    blocks = -(-k // block)
    weights, scales = TensorSpec((n, blocks, block * bits // 8), "u8"), TensorSpec((n, blocks), dtype)
    zeros = {None: None, "whole": TensorSpec((n, -(-blocks * bits // 8)), "u8"), "float": scales}[zero_points]
    return describe("gemm_nbits", TensorSpec((*rows, k), dtype), weights, scales, zeros, bits=bits, block=block, **more)


PRODUCTS = {
    "ragged": product((3,), 21, 328, zero_points="whole", bias=TensorSpec(21), activation="relu"),
    "one row": product((), 64, 2048),
    "large blocks": product((1,), 33, 1416, block=128, zero_points="whole"),
    "blocks longer than a step": product((2,), 16, 1024, block=512),
    "bytes": product((5,), 17, 200, bits=8, block=16, zero_points="whole"),
    "bytes in large blocks": product((1,), 40, 512, bits=8, block=64),
    "two tiles of rows": product((2, 5), 9, 256),
    "less than a chunk": product((1,), 1, 8),
}


@pytest.mark.thorough
def test_the_smallest_tile_on_a_ragged_product(device):
    check_ptx(device, PRODUCTS["ragged"], "tensor_cores", wanted={"rows": 2, "columns": 16, "chunks": 1, "slices": 2})


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_against_the_reference(device, name):
    check_ptx(device, PRODUCTS[name], "tensor_cores", int(DEPTH))


@pytest.mark.parametrize(
    "problem",
    [
        product((1,), 64, 256, dtype="f32"),
        product((1,), 64, 256, zero_points="float"),
        product((1,), 64, 256, block=16),
        product((1,), 64, 252),
    ],
    ids=["f32", "zero points that a half would round", "two scales in a chunk", "a depth that is not whole chunks"],
)
def test_what_it_cannot_do_exactly_is_left_to_the_others(problem):
    assert [own[ALGORITHM] for own in Variants(problem, HOPPER).starting_points()] == ["dots"]


@pytest.mark.parametrize("algorithm", ["dots", "tensor_cores"])
@pytest.mark.parametrize("block", [32, 128])
def test_weights_are_read_16_bytes_at_a_time(algorithm, block):
    variants = Variants(product((1,), 64, 8192, block=block), HOPPER)
    [launch] = variants.plan(variants.completed({ALGORITHM: algorithm})).launches
    assert launch.source.count("weights[") == launch.source.count("uint4 *)&weights[") > 0


@pytest.mark.parametrize(("rows", "algorithm"), [(1, "tensor_cores"), (20, "tensor_cores"), (64, "blocks")])
def test_it_is_the_default_for_a_few_rows(rows, algorithm):
    assert Variants(product((rows,), 4096, 4096), HOPPER).default[ALGORITHM] == algorithm
