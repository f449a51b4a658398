"""What an Index claims of itself must hold for the C that it prints: alignment and bounds tests rest on it."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from kernwright.codegen.index import Index, unflattened
from tests.examples import examples

RANGES = {"a": range(0, 40, 8), "b": range(0, 6, 2), "c": range(3)}
VARIABLES = {name: Index.variable(name, 0, values[-1], values.step) for name, values in RANGES.items()}
POINTS = [dict(zip(RANGES, values, strict=True)) for values in itertools.product(*RANGES.values())]
factors = st.tuples(*[st.sampled_from((0, 1, 2, 3, 4, 12))] * 3)


def value(text, point):
    return eval(str(text).replace("/", "//"), {}, point)


def combined(scales, constant, variables):
    return sum((variables[name] * scale for name, scale in zip(RANGES, scales, strict=True)), constant)


@examples(150)
@given(factors, st.integers(0, 30), st.integers(1, 24), st.booleans())
def test_quotients_and_remainders_keep_their_value_range_and_multiple(scales, constant, divisor, remainder):
    index = combined(scales, Index.of(constant), VARIABLES)
    result = index % divisor if remainder else index // divisor
    for point in POINTS:
        exact = divmod(combined(scales, constant, point), divisor)[remainder]
        assert value(result, point) == exact
        assert result.low <= exact <= result.high
        assert exact % (result.multiple or 1) == 0


@examples(150)
@given(factors, st.integers(-40, 40), st.integers(0, 60))
def test_bounds_tests_pass_exactly_inside(scales, constant, extent):
    tests = combined(scales, Index.of(constant), VARIABLES).within(extent)
    for point in POINTS:
        passes = tests is not None and all(value(test, point) for test in tests)
        assert passes == (0 <= combined(scales, constant, point) < extent)


def test_a_quotient_keeps_what_is_left_of_the_multiple():
    k = Index.variable("k", 0, 8160, 32)
    assert [(k % 128 // 8).multiple, (k // 32).multiple, (k // 24).multiple] == [4, 1, 1]


def test_only_the_slowest_axis_overflows():
    assert {axis: at.constant for axis, at in unflattened(Index.of(29), {"n": 2, "h": 3, "w": 4}).items()} == {
        "n": 2,
        "h": 1,
        "w": 1,
    }
