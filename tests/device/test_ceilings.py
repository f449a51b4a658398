import tracemalloc

import numpy as np
import pytest

from kernwright.core.tensor import TensorSpec
from kernwright.tuner import ceilings
from tests.back_ends import device_with
from tests.examples import GPU


@pytest.mark.parametrize(("bandwidth", "largest"), [(4e9, 64), (80e9, 64), (400e9, 256), (3e12, 1024)])
def test_only_fast_memory_gets_a_large_copy(bandwidth, largest, monkeypatch):
    class Described:
        info = GPU

    sizes = []
    monkeypatch.setattr(ceilings, "_timed_copy", lambda device, size: sizes.append(size) or (size, size / bandwidth))
    assert ceilings._bandwidth(Described) == pytest.approx(bandwidth)
    assert max(sizes) == largest << 20


@pytest.mark.parametrize("api", ["opencl", "gles", "vulkan"])
def test_the_source_of_the_copy_is_filled_without_a_host_array_of_its_size(api):
    device, spec = device_with(api), TensorSpec((8 * 1024 + 3, 1024), "f4")
    tracemalloc.start()
    array = ceilings._random_on(device, spec)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < spec.nbytes / 2
    assert np.all(array.get().std(axis=1) > 0.1)
