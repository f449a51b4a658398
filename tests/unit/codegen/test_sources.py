"""What emitted kernels must look like, where running them on a CPU would not tell."""

import re
from dataclasses import replace

import pytest

from kernwright import TensorSpec, constant, describe
from kernwright.algorithms.variants import Variants
from kernwright.codegen.environment import indented
from kernwright.core.plan import without_comments
from kernwright.operators import ALL_OPERATORS
from tests.examples import CPU, GLES, GPU, each_algorithm

ROOMY = replace(GPU, memory=0, max_buffer=0)


def source(problem, device=GPU, **knobs):
    variants = Variants(problem, device)
    return variants.plan(variants.completed(knobs)).launches[-1].source


@pytest.mark.parametrize(("dtype", "piece"), [("f32", "float4"), ("f16", "uint4")])
def test_a_gpu_moves_sixteen_bytes_at_a_time(dtype, piece):
    text = source(describe("lrn", TensorSpec((8, 64, 56, 56), dtype)))
    assert f"*(global const {piece} *)" in text
    assert f"*(global {piece} *)" in text


def test_a_misaligned_view_gets_scalar_loads_on_a_gpu_but_not_on_a_cpu():
    problem = describe("lrn", TensorSpec((8, 64, 56, 56), alignment=4))
    assert "*(global const" not in source(problem, vector_width=4)
    assert "*(global const unaligned_float4 *)" in source(problem, CPU, vector_width=4)


@pytest.mark.parametrize(("batch", "index"), [(2040, "int"), (2049, "long")])
def test_indices_are_64_bit_only_where_they_must_be(batch, index):
    text = source(describe("lrn", TensorSpec((batch, 16, 256, 256), "f16")), ROOMY, rows=1)
    assert f"const {index} x_at" in text


def test_an_unpadded_convolution_tests_no_bounds():
    problem = describe("depthwise_conv2d", TensorSpec((1, 10, 10, 32)), TensorSpec((1, 3, 3, 32)), layout="NHWC")
    assert "?" not in source(problem, rows=2, columns=2)


def test_types_of_one_size_move_by_the_same_kernel():
    assert len({source(describe("reorg", TensorSpec((1, 8, 4, 4), dtype), stride=2)) for dtype in ("f32", "s32")}) == 1


def test_far_constants_are_kept_from_a_shader_compiler():
    problem = describe("space_to_batch", TensorSpec((32, 384, 65, 65)), block=2, padding=(2, 3, 2, 3))
    text = source(problem, GLES, algorithm="direct", run=1, repeat=1)
    assert "y[y_offset + far(y_at + 30105600)]" in text


def test_the_fetches_of_a_convolution_declare_no_name_twice_in_one_scope():
    problem = describe("conv2d", TensorSpec((2, 3, 32, 32)), constant(TensorSpec((16, 3, 7, 7))), padding=3)
    scopes = [set()]
    for token, name in re.findall(r"([{}])|const int (\w+) =", source(problem, algorithm="blocks")):
        assert name not in scopes[-1]
        scopes = [*scopes, set()] if token == "{" else scopes[:-1] if token else [*scopes[:-1], scopes[-1] | {name}]


@pytest.mark.parametrize("name", ALL_OPERATORS)
@pytest.mark.thorough
def test_kernels_have_a_heading_and_long_ones_have_comments(name):
    for variants, config in each_algorithm(ALL_OPERATORS[name], replace(GPU, features=(*GPU.features, "ptx_mma"))):
        for launch in variants.plan(config).launches:
            heading, body = launch.source.split("\nkernel void ")
            assert f"// Algorithm: {config['algorithm']}. Config: " in heading
            assert f"// Launch: {launch.grid[0]} work-items" in heading
            assert all(f"{knob}={value}" in heading for knob, value in config.items() if knob != "algorithm")
            assert body.count("\n") < 80 or "// " in body, (launch.name, config)


@pytest.mark.parametrize("place", range(1, 7))
def test_a_comment_changes_nothing_else_of_the_code(place):
    lines = ["void f() {", "", "a();", "", "", "b();", "", "}"]
    commented = [*lines[:place], "// Why {.", *lines[place:]]
    assert without_comments(indented("\n".join(commented))) == indented("\n".join(lines))
