"""Fused blocks on tensor cores. Without an NVIDIA GPU, the PTX instructions are emulated."""

import pytest

from kernwright import TensorSpec, describe
from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.operators import ALL_OPERATORS
from tests.device.test_integer_units import check_ptx
from tests.device.test_matrix_units import HOPPER
from tests.examples import DEPTH


def block(dtype, image, hidden, outputs, kernel=3, activation="relu6", **window):
    """Without `hidden` nothing is expanded, and without `outputs` nothing is projected."""
    x, stages = TensorSpec(image, dtype), {}

    def add(stage, count, size=1, **params):
        weights = TensorSpec((count, size, size, x.shape[-1] // params.get("groups", 1)), dtype)
        stages[stage] = describe("conv2d", x, weights, TensorSpec(count), layout="NHWC", **params)
        return stages[stage].output

    if hidden:
        x = add("expand", hidden, activation=activation)
    window.setdefault("padding", kernel // 2)
    x = add("depthwise", x.shape[-1], kernel, groups=x.shape[-1], activation=activation, **window)
    if outputs:
        add("project", outputs, residual=TensorSpec((*x.shape[:3], outputs), dtype))
    return ALL_OPERATORS["conv_block"].problem(**stages)


BLOCKS = {
    "inverted residual": block("f16", (2, 9, 11, 24), 40, 20, stride=2),
    "f32": block("f32", (1, 6, 19, 12), 20, 16),
    "separable": block("f16", (1, 10, 7, 40), 0, 32, activation=None, padding=(0, 2, 1, 0)),
    "separable f32": block("f32", (2, 7, 9, 12), 0, 7, stride=(1, 3), dilation=2),
    "unprojected": block("f16", (1, 7, 7, 64), 72, 0, 5, "silu"),
    "even window": block("f16", (1, 5, 30, 8), 16, 8, 2, "relu", stride=(2, 1), dilation=(1, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_give_the_right_results(device, name):
    if device.info.kind == "cpu":
        pytest.skip("PoCL miscompiles so many barriers in branches; test_oclgrind.py runs this on the simulator")
    check_ptx(device, BLOCKS[name], "tensor_cores", int(DEPTH))


@pytest.mark.parametrize("name", BLOCKS)
def test_they_are_the_default_where_there_are_tensor_cores(name):
    variants = Variants(BLOCKS[name], HOPPER)
    assert variants.default[ALGORITHM] == "tensor_cores"
    assert "mma.sync" in variants.plan(variants.default).launches[-1].source


def test_channels_that_fill_no_whole_pieces_are_left_to_plain_tiles():
    assert Variants(block("f16", (1, 7, 7, 12), 24, 8), HOPPER).default[ALGORITHM] == "tiles"
