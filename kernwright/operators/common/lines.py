"""Tensors of the shape (outer, n, inner), for operators that work along one axis."""

from kernwright.core.dtypes import FLOATS
from kernwright.core.errors import invalid
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import require

AXES = ("outer", "n", "inner")
EXAMPLE_NUMBERS = ("f32", "f32", "f16", "f16", "s32", "s64", "s64", "u8", "s8", "s16", "u32", "u64")


def check_numbers(argument: str, spec: TensorSpec) -> None:
    if spec.dtype not in FLOATS and spec.dtype.kind not in "iu":
        raise invalid(f"the dtype of {argument}", spec.dtype.name, "float32, float16 or an integer type")


def check_lines(argument: str, spec: TensorSpec) -> None:
    check_numbers(argument, require(argument, spec))
    if spec.ndim != len(AXES):
        raise invalid(f"the shape of {argument}", spec.shape, "(outer, n, inner)")
