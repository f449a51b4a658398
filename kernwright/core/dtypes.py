"""Element types and their names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernwright.core.errors import invalid

DType = np.dtype[Any]
HostArray = NDArray[Any]

F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
U8: DType = np.dtype(np.uint8)
S32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
S64: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(np.bool_)
FLOATS = (F32, F16)
QUANTIZED: tuple[DType, ...] = (np.dtype(np.uint8), np.dtype(np.int8))

_KIND_LETTERS = {"f": "f", "u": "u", "i": "s", "c": "c"}
# NumPy reads "u8" and "f16" as byte counts, so these are looked up before it is asked.
_ALIASES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"{letter}{bits}": f"int{bits}" for letter in "si" for bits in (8, 16, 32, 64)},
    "c64": "complex64",
    "qasymm8": "uint8",
    "qasymm8_signed": "int8",
    "qs8": "int8",
    "qs16": "int16",
}


def parse_dtype(value: Any, argument: str = "dtype") -> DType:
    """Takes a NumPy type or name, a short name such as f16, or one of Arm's names."""
    name = value
    if isinstance(value, str):
        name = _ALIASES.get(
            value.lower(), value.lower() if value.lower() in np.sctypeDict and len(value) > 3 else value
        )
    try:
        if name is None:
            raise TypeError
        dtype: DType = np.dtype(name)
        if dtype.fields or dtype.subdtype:
            raise TypeError
    except (TypeError, ValueError, SyntaxError):
        raise invalid(argument, value, "a type such as f32, f16, u8, s16, float32 or qasymm8") from None
    return dtype


def short_name(dtype: DType) -> str:
    """f32, u8, s16: the spelling in config ids."""
    letter = _KIND_LETTERS.get(dtype.kind)
    return f"{letter}{8 * dtype.itemsize}" if letter else dtype.name.partition("[")[0]


def unsigned(itemsize: int) -> DType:
    """The type that stands for the bits of any element of this size."""
    return np.dtype(f"u{itemsize}")
