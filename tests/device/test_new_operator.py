"""The operator that the contributors' page adds."""

import re
from pathlib import Path

import jinja2
import numpy as np
import pytest

import kernwright
from kernwright.codegen.environment import environment
from tests.back_ends import device_with

PAGE = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text("utf-8")


@pytest.mark.parametrize("api", ["opencl", "gles"])
def test_it_squares(api, monkeypatch):
    module, template = (re.search(rf"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1] for kind in ("python", "jinja"))
    loaders = [jinja2.DictLoader({"ops/square.jinja": template}), environment().loader]
    monkeypatch.setattr(environment(), "loader", jinja2.ChoiceLoader(loaders))
    exec(module, names := {})
    x = np.arange(30, dtype="f4").reshape(1, 2, 3, 5)
    kernel = kernwright.prepare(kernwright.describe(names["Square"](), x), device_with(api))
    np.testing.assert_array_equal(kernel(x), x * x)


def test_the_imports_that_version_0_1_showed_still_work():
    from kernwright.operators import arguments, buffers, images, knobs
    from kernwright.operators.tiling import Tiled, Tiling

    assert all([arguments.check_dtype, buffers.output_views, images.checked_image, knobs.vector_widths, Tiled, Tiling])
