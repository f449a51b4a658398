import numpy as np
import pytest

import kernwright
from kernwright.core.errors import BuildError
from tests.back_ends import device_with

SHADER = """// Doubles a matrix.
layout(binding = 0) readonly buffer Input { {{ x | ctype }} x[]; };
layout(binding = 1) writeonly buffer Output { {{ out | ctype }} y[]; };
void main() {
    uint first = gl_GlobalInvocationID.y * {{ x.shape[1] }}u + gl_GlobalInvocationID.x * {{ width }}u;
    {% for i in range(width) %}
    y[first + {{ i }}u] = x[first + {{ i }}u] + x[first + {{ i }}u];
    {% endfor %}
}"""
KERNEL = (
    "kernel void f(global int *x, global int *y) { int i = get_global_id(1) * 8 + get_global_id(0); y[i] = 2 * x[i]; }"
)
X = np.arange(48, dtype=np.int32).reshape(6, 8)


def doubling(template, widths=(1,), **options):
    return kernwright.custom_op(
        "twice",
        template,
        {"width": widths},
        grid=lambda x, width: (x.shape[1] // width, x.shape[0]),
        reference=lambda x: 2 * x,
        **options,
    )


@pytest.fixture(params=["gles", "vulkan"])
def shaders(request):
    return device_with(request.param)


def test_a_shader_takes_arrays_and_views(shaders):
    twice = doubling(SHADER, (2,))
    np.testing.assert_array_equal(twice(X.T.astype("f"), device=shaders), 2 * X.T)
    last_rows = shaders.view(shaders.to_device(X), kernwright.TensorSpec((5, 8), "int32"), 32)
    np.testing.assert_array_equal(twice(last_rows).get(), 2 * X[1:])


def test_tuning_rejects_the_config_that_leaves_columns_out(shaders):
    problem = kernwright.describe(doubling(SHADER, (1, 3), local=(1, 1)), X)
    result = kernwright.tune(problem, shaders, trials=2)
    assert ({own.config["width"] for own in result.trials if own.status == "ok"}, len(result.trials)) == ({1}, 2)


def test_each_device_takes_its_own_language(shaders):
    both = doubling({"opencl": KERNEL, "glsl": SHADER})
    for device in (shaders, device_with("opencl")):
        np.testing.assert_array_equal(both(X, device=device), 2 * X)
    with pytest.raises(kernwright.UnsupportedError, match=r"written in GLSL, and .* needs OpenCL C"):
        doubling(SHADER)(X, device="opencl")
    with pytest.raises(ValueError, match="keys of template"):
        doubling({"vulkan": SHADER})


def test_a_shader_may_give_its_own_version_and_local_size(shaders):
    whole = "/* Mine. */\n#version 310 es\nlayout(local_size_x = 4) in;\n" + SHADER
    np.testing.assert_array_equal(doubling(whole, local=(4, 1))(X, device=shaders), 2 * X)
    with pytest.raises(BuildError, match="declares the local size"):
        doubling(whole, local=(2, 1))(X, device=shaders)


@pytest.mark.parametrize("opening", ["", "#version 310 es\n"])
def test_a_compilers_error_points_to_the_templates_line(shaders, opening):
    broken = opening + SHADER.replace("{% endfor %}", "{% endfor %}\n    y[0] = missing;")
    with pytest.raises(BuildError, match=rf"line {9 + bool(opening)}: .*\n.*= missing;"):
        doubling(broken, (4,))(X, device=shaders)
