"""Every operator renders to valid GLSL ES 3.10, by the reference compiler's word."""

import shutil
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernwright.algorithms.variants import Variants
from kernwright.codegen.kernel import KernelSpec, KernelWriter
from kernwright.core.errors import UnsupportedError
from kernwright.operators import ALL_OPERATORS
from tests.examples import GLES, example_config, example_problem, examples, picker


@pytest.mark.skipif(not shutil.which("glslangValidator"), reason="needs glslangValidator")
@pytest.mark.parametrize("name", ALL_OPERATORS)
@examples(1)
@given(data=st.data())
def test_shaders_compile(name, data):
    pick = picker(data)
    problem = example_problem(ALL_OPERATORS[name], pick)
    variants = Variants(problem, GLES)
    for source in variants.plan(example_config(variants, pick)).sources.values():
        done = subprocess.run(
            ["glslangValidator", "--stdin", "-S", "comp"], input=source, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + source


def test_nested_loops_are_counted_as_llvmpipe_counts_them():
    def fits(outer, inner):
        kernel = KernelWriter(KernelSpec("nested", "", {}, 1, 1, 1), replace(GLES, max_loop_steps=65535), "int")
        kernel.loop("i", outer, caller=lambda i: kernel.loop("j", inner, caller=lambda j: ""))
        try:
            kernel._check_limits()
        except UnsupportedError:
            return False
        return True

    assert (fits(978, 65), fits(979, 65)) == (True, False)
