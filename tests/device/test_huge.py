"""Tensors whose indices do not fit in 32 bits."""

import numpy as np
import pytest

from kernwright import ops


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    shape = (3, 4, 13_500, 13_504)
    if device.info.max_buffer < np.prod(shape):
        pytest.skip("the device's buffers are too small")
    x = np.resize(np.random.default_rng(0).integers(256, size=1_000_003, dtype=np.uint8), shape)
    assert x.size > 2**31
    y = ops.reorg(device.to_device(x), stride=2).get()
    for phase, (dy, dx) in enumerate(np.ndindex(2, 2)):
        assert np.array_equal(y[:, 4 * phase : 4 * phase + 4], x[:, :, dy::2, dx::2])


@pytest.mark.slow
def test_arithmetic_on_more_than_2_to_the_31_elements(device):
    shape = (2_100, 16, 256, 256)
    if device.info.max_buffer < 2 * np.prod(shape):
        pytest.skip("the device's buffers are too small")
    rng = np.random.default_rng(0)
    x = np.resize(rng.uniform(-1, 1, 1_000_003).astype(np.float16), shape)
    weights = rng.uniform(-1, 1, (16, 1, 3, 3)).astype(np.float16)
    y = ops.depthwise_conv2d(device.to_device(x), weights, padding=1)
    for image in (0, 2_047, 2_048, 2_099):
        np.testing.assert_allclose(y[image].get(), ops.depthwise_conv2d(x[image], weights, padding=1), atol=4e-3)
