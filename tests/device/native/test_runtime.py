"""The C runtime on each API that has a driver here."""

import os
import subprocess
from pathlib import Path

import pytest

from kernwright.backends.vulkan.compiler import find_compiler
from kernwright.native import runtime_files
from tests.back_ends import device_with

OPENCL = """
kernel void add(global const float *x, global float *y, int n, read_only image1d_buffer_t t) {
    const int i = get_global_id(0);
    y[i] = x[i] + read_imagef(t, i).x + n;
}
"""
SHADER = """
layout(local_size_x = 8) in;
layout(std430, binding = 0) readonly buffer X { float x[]; };
layout(std430, binding = 1) buffer Y { float y[]; };
layout(binding = 2) uniform highp samplerBuffer t;
void main() {
    int i = int(gl_GlobalInvocationID.x);
    y[i] = x[i] + texelFetch(t, i).x + float(n);
}
"""
GLES = "#version 310 es\n#extension GL_EXT_texture_buffer : require\nlayout(location = 0) uniform int n;" + SHADER
VULKAN = "#version 450\nlayout(push_constant) uniform N { int n; };" + SHADER


@pytest.fixture(scope="module")
def exercise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    for name, text in runtime_files().items():
        (folder / name).write_text(text)
    sources = [*folder.glob("*.c"), Path(__file__).with_name("exercise.c")]
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{folder}"]
    subprocess.run(["cc", *flags, *sources, "-o", folder / "exercise", "-ldl"], check=True)
    return folder / "exercise"


@pytest.mark.parametrize("api", ["opencl", "vulkan", "gles"])
def test_every_function(api, exercise, tmp_path):
    if not device_with(api).info.max_texels:
        pytest.skip("the device has no textures over buffers")
    code = find_compiler().compile(VULKAN) if api == "vulkan" else {"opencl": OPENCL, "gles": GLES}[api].encode()
    (tmp_path / "code").write_bytes(code)
    layers = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"} if "KERNWRIGHT_VULKAN_VALIDATE" in os.environ else {}
    done = subprocess.run([exercise, api, tmp_path / "code"], env=os.environ | layers, capture_output=True, text=True)
    # The validation layers write to standard output.
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
