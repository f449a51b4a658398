"""Requantization against values worked out by hand from the definition of its two roundings."""

import numpy as np
import pytest

from kernwright.core.epilogue import Activation
from kernwright.operators.common.quantization import Quantization, requantization, requantize

INT8 = np.dtype(np.int8)


def steps(multiplier, activation=None):
    one = Quantization((1.0,), 0)
    return requantization(one, Quantization((multiplier,), 0), one, activation, INT8, -3)


@pytest.mark.parametrize(
    ("multiplier", "sums", "expected"),
    [
        (0.5, [1, -1, 3, -3], [1, 0, 2, -1]),  # The product alone rounds halves up.
        (0.25, [1, 2, -2, 5, -6], [1, 1, -1, 2, -2]),  # 1/4 and 5/4 are rounded up twice.
        (3.0, [5, -43, 2**30], [15, -128, 127]),
        (2.0**-40, [2**30, -(2**30)], [0, 0]),
    ],
)
def test_roundings(multiplier, sums, expected):
    assert requantize(np.reshape(sums, (1, 1, 1, -1)), steps(multiplier)).ravel().tolist() == expected


def test_a_clamp_is_in_real_units():
    one = Quantization((1.0,), 0)
    clamped = requantization(one, one, Quantization((0.25,), -100), Activation("clamp", 0.0, 6.0), INT8, -3)
    assert (clamped.low, clamped.high) == (-100, -76)
