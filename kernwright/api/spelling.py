"""Calls spelled as text, as the command line and workload files give them."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kernwright.api.describing import describe
from kernwright.core.dtypes import parse_dtype
from kernwright.core.errors import invalid
from kernwright.core.problem import Op, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.constant import constant

_WORDS = {"true": True, "false": False, "none": None}
_LONGEST_VALUE = 100_000


def describe_spelled(
    op: Op, arguments: Mapping[str, Any], dtype: Any = "f32", constants: Sequence[str] = ()
) -> Problem:
    """Describes a call whose tensors are shapes, and whose other arguments may be text."""
    common, values = parse_dtype(dtype), {}
    for name, value in arguments.items():
        if name in op.tensors:
            spec = parse_tensor(name, value, op.input_dtype(name, common))
            values[name] = constant(spec) if name in constants else spec
        else:
            values[name] = parse_value(name, value) if isinstance(value, str) else value
    for name in constants:
        if name not in op.tensors or name not in arguments:
            raise invalid(
                "constant", name, f"one of the tensors given: {', '.join(n for n in op.tensors if n in arguments)}"
            )
    return describe(op, **values)


def parse_tensor(name: str, value: Any, dtype: Any) -> TensorSpec:
    """Takes 1x64x26x26, 1,64,26,26 or a list. A suffix, as in 64:f32, gives this tensor a type of its own."""
    extents = value if isinstance(value, list) else [value]
    if isinstance(value, str):
        text, _, own = value.partition(":")
        dtype = parse_dtype(own.strip(), f"the dtype of {name}") if own else dtype
        parts = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", text.strip().strip("()[]").rstrip(","))
        extents = [int(part) if re.fullmatch(r"[0-9]{1,18}", part) else None for part in parts]
    if not all(type(extent) is int and extent >= 0 for extent in extents):
        raise invalid(f"the shape of {name}", value, "whole numbers joined by x, such as 1x64x26x26")
    return TensorSpec(extents, dtype)


def parse_value(name: str, text: str) -> Any:
    """Takes a number, a word, several of them joined by commas, 2x2, or nested lists in brackets."""
    text = text.strip()
    if len(text) > _LONGEST_VALUE:
        raise invalid(name, text, f"at most {_LONGEST_VALUE} characters")
    if any(bracket in text for bracket in "(["):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise invalid(name, text, "values joined by commas, or a list such as [[0, 1], [0, 1]]") from None
    parts = re.split(r"[xX]" if re.fullmatch(r"\d+([xX]\d+)+", text) else r"[,:]", text)
    values = [_scalar(part.strip()) for part in parts]
    return values[0] if len(values) == 1 else tuple(values)


def _scalar(text: str) -> Any:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), text)
