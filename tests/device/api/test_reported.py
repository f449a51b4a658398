"""Inputs made after public bug reports against other libraries. Each case names its report."""

import json
from pathlib import Path

import numpy as np
import pytest

from kernwright import ops

CASES = [json.loads(line) for line in (Path(__file__).parents[2] / "data" / "reported.jsonl").read_text().splitlines()]


def filled(shape, dtype, data):
    """Short data repeats."""
    return np.resize(np.array(data, np.float64), shape).astype(dtype)


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_a_reported_fault_is_absent(device, case):
    got = getattr(ops, case["op"])(*[entry and filled(**entry) for entry in case["tensors"]], **case["params"])
    np.testing.assert_allclose(got, filled(**case["expected"]), rtol=0, atol=case["atol"], strict=True)
