import math

import pytest

from kernwright.bench.overhead import measure_overhead
from tests.calls import CALLS


@pytest.mark.thorough
def test_every_operator_is_measured(device):
    rows = measure_overhead(device, rounds=1)
    assert [row.pop("operator") for row in rows] == list(CALLS)
    for row in rows:
        assert list(row) == ["bare_us", "prepared_us", "alternating_us", "ops_us"]
        assert row["bare_us"] > 0
        assert all(map(math.isfinite, row.values()))
