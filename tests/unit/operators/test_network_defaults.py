"""What the untuned kernels of a network's small layers look like on a GPU."""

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
