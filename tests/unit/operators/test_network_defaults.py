"""What the untuned kernels of a network's small layers look like on a GPU."""

from dataclasses import replace

import pytest

import kernwright
from kernwright import TensorSpec
from kernwright.algorithms.variants import Variants
from tests.examples import GPU


def default_plan(name, *tensors, **params):
    variants = Variants(kernwright.describe(name, *tensors, **params), GPU)
    return variants.plan(variants.default)


def test_one_row_of_softmax_is_shared_by_a_team():
    (launch,) = default_plan("softmax", TensorSpec((1, 1000))).launches
    assert "barrier" in launch.source


@pytest.mark.parametrize(("shape", "axes"), [((1, 32, 112, 112), (2, 3)), ((1, 112, 112, 32), (1, 2))])
def test_a_mean_with_few_results_keeps_thousands_of_work_items_busy(shape, axes):
    assert default_plan("reduce_mean", TensorSpec(shape), axes=axes).launches[0].grid[0] >= 4096


def test_permuted_memory_is_walked_as_dense_memory_is():
    def body(spec):
        (launch,) = default_plan("elementwise", spec, spec, function="add", out=spec).launches
        return launch.grid, launch.source.count("float4")

    assert body(TensorSpec((8, 3, 14, 14), strides=(588, 1, 42, 3))) == body(TensorSpec((8, 3, 14, 14)))


@pytest.mark.parametrize("widest", [4, 16])
@pytest.mark.parametrize(("side", "kernel", "stride"), [(19, 3, 1), (30, 3, 1), (27, 5, 2)])
def test_a_work_item_takes_whole_rows_of_a_plane_that_is_no_multiple_of_four(side, kernel, stride, widest):
    tensors = TensorSpec((64, 240, side, side)), TensorSpec((240, 1, kernel, kernel))
    problem = kernwright.describe("depthwise_conv2d", *tensors, stride=stride, padding=kernel // 2)
    config = Variants(problem, replace(GPU, max_vector_width=widest)).default
    assert config["algorithm"] == "staged"
    assert config["columns"] * config["vector_width"] >= problem.output.shape[-1]
