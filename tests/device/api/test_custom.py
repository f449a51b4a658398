import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernwright
from kernwright.backends.discovery import child_environment
from kernwright.core.errors import BuildError

EXAMPLE = Path(__file__).parents[3] / "examples" / "transpose" / "transpose.py"

axpy = kernwright.custom_op(
    "axpy",
    template="""{% set T = x | ctype %}
    kernel void axpy(global const {{ T }} *x, global const {{ T }} *y, global {{ T }} *result) {
        size_t i = get_global_id(0);
        result[i] = {{ a }} * x[i] + y[i];
    }""",
    scalars={"a": 2},
    grid=lambda out: out.size,
    reference=lambda x, y, a: np.add(a * x, y, out=y),
)


@pytest.fixture(autouse=True)
def _opencl_only(device):
    if device.info.api != "opencl":
        pytest.skip("a user's kernel is OpenCL C")


def test_calls_take_host_arrays_device_arrays_and_views(device):
    x, y = np.random.default_rng(0).integers(-99, 99, (2, 6, 8)).astype(np.float32)
    np.testing.assert_array_equal(axpy(x, y), 2 * x + y)
    np.testing.assert_array_equal(axpy(y=y[::-1], x=np.asfortranarray(x), a=3), 3 * x + y[::-1])
    both, wide = device.to_device(np.stack([x, y])), device.to_device(np.zeros((6, 16), np.float32))
    np.testing.assert_array_equal(axpy(both[0], kernwright.constant(y)).get(), 2 * x + y)
    out = wide[:, 1::2]
    assert axpy(both[0], both[1], out=out) is out
    np.testing.assert_array_equal(wide.get(), np.stack([0 * x, 2 * x + y], -1).reshape(6, 16))
    assert axpy(x[:0], y[:0]).shape == (0, 8)
    assert kernwright.prepare(kernwright.describe(axpy, x, y)).origin == "default"
    with pytest.raises(ValueError, match="missing a required argument: 'y'"):
        axpy(x)
    with pytest.raises(ValueError, match="out overlaps x"):
        axpy(x, y, out=x)


def test_autotune_tunes_once_and_leaves_the_callers_arrays_alone(device, monkeypatch):
    x, y = np.arange(64, dtype=np.int32), device.to_device(np.ones(64, np.int32))
    problem = kernwright.describe(axpy, x, y)
    with kernwright.autotune(trials=2):
        np.testing.assert_array_equal(axpy(x, y).get(), 2 * np.arange(64) + 1)
        monkeypatch.setattr(subprocess, "Popen", None)
        assert kernwright.prepare(problem, strict=True).origin == "tuned"
    assert [trial.status for trial in kernwright.tune(problem, trials=2).trials] == ["ok", "ok"]
    assert (x.tolist(), y.get().tolist()) == (list(range(64)), [1] * 64)


def test_a_compilers_error_points_to_the_templates_line(tmp_path):
    template = tmp_path / "broken.cl"
    template.write_text(
        "{# a comment\nof two lines #}\nkernel void f(global float *x, global float *y) {\n"
        "{% for i in range(9) %}\n    y[{{ i }}] = 0;\n{% endfor %}\n    {{ 'y[0]' }} = missing;\n}\n"
    )
    op = kernwright.custom_op("broken", template, grid=lambda: 1, reference=lambda x: x)
    with pytest.raises(BuildError, match=r"(?s)broken\.cl, line 7: .*= missing;\n.*undeclared"):
        op(np.zeros(9, np.float32))


@pytest.mark.thorough
def test_the_worked_example_runs():
    done = subprocess.run([sys.executable, EXAMPLE], env=child_environment(), capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["right"], done.stderr
    assert len(EXAMPLE.read_text().splitlines()) < 25
