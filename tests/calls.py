"""One small call of each operator with data, and its right answer, for tests of what happens around a kernel."""

import os
import subprocess
import sys
import textwrap

import numpy as np

import kernwright
from kernwright.backends.discovery import child_environment
from kernwright.core.accuracy import mismatch

IMAGE = (2, 4, 6, 6)
#: For each operator, the shapes of its tensors in order, and its parameters.
CALLS = {
    "depthwise_conv2d": ({"x": IMAGE, "weights": (4, 1, 3, 3), "bias": (4,)}, {"padding": 1}),
    "space_to_batch": ({"x": IMAGE}, {"block": 2}),
    "batch_to_space": ({"x": (4, 2, 3, 3)}, {"block": 2}),
    "reorg": ({"x": IMAGE}, {"stride": 2}),
    "lrn": ({"x": IMAGE}, {"size": 3, "alpha": 1.0}),
    "batch_norm": ({"x": IMAGE, **dict.fromkeys(("mean", "var", "gamma", "beta"), (4,))}, {}),
    "interleave4x4": ({"a": (6, 5)}, {}),
    "transpose1xw": ({"b": (6, 5)}, {}),
    "gemm": ({"a": (6, 6), "b": (6, 6), "c": (6, 6)}, {}),
    "gemm_nbits": ({"a": (6, 32), "weights": (6, 1, 16), "scales": (6, 1)}, {}),
    "conv2d": ({"x": IMAGE, "weights": (4, 4, 3, 3), "bias": (4,), "residual": IMAGE}, {"padding": 1}),
    "conv_transpose2d": ({"x": IMAGE, "weights": (4, 3, 4, 4), "bias": (3,)}, {"stride": 2, "padding": 1}),
    "pool2d": ({"x": IMAGE}, {"kernel": 3, "stride": 2, "padding": 1}),
    "elementwise": ({"a": IMAGE, "b": (4, 1, 1)}, {"function": "mul"}),
    "reduce_mean": ({"x": IMAGE}, {"axes": (2, 3)}),
    "softmax": ({"x": IMAGE}, {}),
    "resize": ({"x": IMAGE}, {"size": (7, 4)}),
    "depth_to_space": ({"x": IMAGE}, {"block": 2}),
    "transpose": ({"x": IMAGE}, {"axes": (0, 2, 3, 1)}),
    "slice": ({"x": IMAGE}, {"starts": (0, 1, 0, -1), "stops": (2, 3, 6, 0), "steps": (1, 1, 2, -1)}),
    "pad": ({"x": IMAGE}, {"before": (0, 0, 1, 1), "after": (0, 0, 0, 2)}),
    "concat": ({"a": IMAGE, "b": (2, 1, 6, 6)}, {"axis": 1}),
    "cast": ({"x": IMAGE}, {"dtype": "f32"}),
    "layer_norm": ({"x": IMAGE, "scale": (6,), "bias": (6,)}, {}),
    "rms_norm": ({"x": IMAGE, "scale": (6, 6)}, {"axis": 2}),
    "group_norm": ({"x": IMAGE, "scale": (4,), "bias": (4,)}, {"groups": 2, "activation": "silu"}),
    "attention": ({"q": IMAGE, "k": (2, 2, 5, 6), "v": (2, 2, 5, 6), "mask": (6, 5)}, {"causal": True}),
}
#: The tensors among those that are uint8.
BYTES = {("gemm_nbits", "weights")}


def values(shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 2, shape).astype(np.float32)


def sample(name, seed=0):
    """The operator, its tensors and its parameters."""
    shapes, params = CALLS[name]
    tensors = [values(shape, (seed, position)) for position, shape in enumerate(shapes.values())]
    for position, tensor in enumerate(shapes):
        if (name, tensor) in BYTES:
            tensors[position] = (np.abs(tensors[position]) * 127).astype("u1")
    return getattr(kernwright.ops, name), tensors, params


def assert_right(got, operator, tensors, params):
    problem = kernwright.describe(operator, *tensors, **params)
    given = dict(zip(problem.op.tensors, tensors, strict=False))
    expected = problem.op.reference(problem, {name: given[name] for name in problem.inputs})
    assert (got.shape, got.dtype) == (problem.output.shape, problem.output.dtype)
    assert mismatch(got, expected, problem.op.tolerance(problem)) is None


def python(code, *wrapper, **variables):
    """Runs code in a new process, and returns what it printed."""
    command = [*wrapper, sys.executable, "-c", textwrap.dedent(code)]
    environment = {**child_environment(), **{name: os.fspath(value) for name, value in variables.items()}}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
