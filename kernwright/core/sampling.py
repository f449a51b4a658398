"""Random test data, quick to make at any size."""

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.tensor import TensorSpec

# Large tensors repeat a block of this many values. It is prime, so no stride of a wrong kernel lands on a repeat.
_PERIOD = 1_000_003


def random_array(
    spec: TensorSpec, rng: np.random.Generator, low: float | None = None, high: float | None = None
) -> HostArray:
    """Uniform values: between -1 and 1 for floats and over the whole range for integers, unless bounds are given."""
    count = min(spec.size, _PERIOD)
    block: HostArray
    if spec.dtype.kind in "iu":
        limits = np.iinfo(spec.dtype)
        first = limits.min if low is None else max(int(low), limits.min)
        last = limits.max if high is None else min(int(high), limits.max)
        block = rng.integers(first, last, count, dtype=spec.dtype, endpoint=True)
    elif spec.dtype.kind == "b":
        block = rng.random(count) < 0.5
    else:
        block = rng.uniform(-1 if low is None else low, 1 if high is None else high, count).astype(spec.dtype)
    return np.resize(block, spec.shape)


def sample_input(spec: TensorSpec, rng: np.random.Generator) -> HostArray:
    """For a network. Wide integers are most often indices or masks, and 0 and 1 are valid as both."""
    if spec.dtype.kind in "iu" and spec.itemsize > 2:
        return rng.integers(0, 2, spec.shape, spec.dtype)
    return random_array(spec, rng)
