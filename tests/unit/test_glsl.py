"""Every operator renders to valid GLSL ES 3.10, by the reference compiler's word."""

import shutil
import subprocess

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kernwright.operators import REGISTRY
from kernwright.operators.variants import Variants
from tests.examples import GLES, example_config, example_problem, examples, picker

pytestmark = pytest.mark.skipif(not shutil.which("glslangValidator"), reason="needs glslangValidator")


@pytest.mark.parametrize("name", REGISTRY)
@examples(10)
@given(data=st.data())
def test_shaders_compile(name, data):
    pick = picker(data)
    problem = example_problem(REGISTRY[name], pick)
    assume(problem.output.itemsize <= 4)
    variants = Variants(problem, GLES)
    for source in variants.plan(example_config(variants, pick)).sources.values():
        done = subprocess.run(
            ["glslangValidator", "--stdin", "-S", "comp"], input=source, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + source
