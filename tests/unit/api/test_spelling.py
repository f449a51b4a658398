import math

import pytest

from kernwright import InvalidArgumentError, TensorSpec
from kernwright.api.spelling import parse_tensor, parse_value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2", 2),
        ("-1e-3", -0.001),
        ("2x3", (2, 3)),
        ("0, 1,0,1", (0, 1, 0, 1)),
        ("[[0, 1], [2, 3]]", ((0, 1), (2, 3))),
        ("same", "same"),
        ("False", False),
        ("none", None),
        ("clamp,-1,1", ("clamp", -1, 1)),
        ("clamp(-inf, 6)", ("clamp", -math.inf, 6)),
        ("('leaky_relu', 0.1)", ("leaky_relu", 0.1)),
        ("(leaky_relu,0.1)", ("leaky_relu", 0.1)),
        ("leaky_relu:0.1", ("leaky_relu", 0.1)),
        ("leaky_relu=0.1", ("leaky_relu", 0.1)),
        ("[0.1,0.2],-3", ((0.1, 0.2), -3)),
    ],
)
def test_values(text, value):
    assert repr(parse_value("v", text)) == repr(value)


@pytest.mark.parametrize("text", ["[1", "(1+2)", "os.system('x')", "[" * 5000, "f(a=1)", "(\0)", "1," * 60_000])
def test_bad_values_are_refused_by_name(text):
    with pytest.raises(InvalidArgumentError, match=r"^padding is"):
        parse_value("padding", text)


@pytest.mark.parametrize("shape", ["2x3", "2X3", "2\N{MULTIPLICATION SIGN}3", "2, 3", "(2, 3,)", "[2,3]", [2, 3]])
def test_shapes(shape):
    assert parse_tensor("x", shape, "f16") == TensorSpec((2, 3), "f16")


def test_a_shape_may_be_empty_or_have_its_own_type():
    assert parse_tensor("x", "64:f32", "f16") == TensorSpec(64, "f32")
    assert parse_tensor("x", "scalar", "f16").shape == ()


@pytest.mark.parametrize("shape", ["", "2x", "-1x3", "2.5", [2, True], [2.0], {}, "9" * 5000, "1x" * 100 + "1"])
def test_bad_shapes_are_refused_by_name(shape):
    with pytest.raises(InvalidArgumentError, match="the shape of bias"):
        parse_tensor("bias", shape, "f32")
