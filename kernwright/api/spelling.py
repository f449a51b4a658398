"""Calls spelled as text, as the command line and workload files give them."""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernwright.api.describing import describe
from kernwright.core.dtypes import parse_dtype
from kernwright.core.errors import invalid
from kernwright.core.problem import Op, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators import find_op
from kernwright.runtime.constant import constant

_WORDS = {"true": True, "false": False, "none": None}
_LONGEST_VALUE = 100_000
_MOST_AXES = 64


def is_custom(text: str) -> bool:
    """Whether the text has the form of a user's own operator, such as my_ops.py:double."""
    return re.search(r"\.py(:[\w.-]*)?$", text) is not None


def find_operator(text: str, folder: Path = Path()) -> Op:
    """A built-in operator, or a user's own from a file whose path starts at `folder`."""
    if not is_custom(text):
        return find_op(text.replace("-", "_"))
    from kernwright.api.custom import load_custom_op

    return load_custom_op(str(folder / Path(text).expanduser()))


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


def shape_parts(value: Any) -> tuple[list[str], str]:
    """The extents of a shape, still as text, and the name of its own type if it has one."""
    text, _, own_dtype = (",".join(map(str, value)) if isinstance(value, list) else str(value)).partition(":")
    text = text.strip().strip("()[]").strip().rstrip(",")
    parts = [] if value == [] or text == "scalar" else re.split(r"[xX\N{MULTIPLICATION SIGN},]", text)
    return [part.strip() for part in parts], own_dtype.strip()


def parse_tensor(name: str, value: Any, dtype: Any) -> TensorSpec:
    """Takes 1x64x26x26, 1,64,26,26 or a list. A suffix, as in 64:f32, gives this tensor a type of its own."""
    parts, own_dtype = shape_parts(value)
    if len(parts) > _MOST_AXES or not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
        raise invalid(f"the shape of {name}", value, "whole numbers joined by x, such as 1x64x26x26")
    return TensorSpec([*map(int, parts)], parse_dtype(own_dtype, f"the dtype of {name}") if own_dtype else dtype)


def parse_value(name: str, text: str) -> Any:
    """Takes a number, a word, several of them joined by commas, 2x2, clamp(0, 6), or nested lists in brackets."""
    text = text.strip()
    if len(text) > _LONGEST_VALUE:
        raise invalid(name, text, f"at most {_LONGEST_VALUE} characters")
    if any(bracket in text for bracket in "(["):
        try:
            return _nested(ast.parse(text, mode="eval").body)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            raise invalid(name, text, "values joined by commas, or a list such as [[0, 1], [0, 1]]") from None
    parts = re.split(r"[xX]" if re.fullmatch(r"\d+([xX]\d+)+", text) else r"[,:=]", text)
    values = [_scalar(part.strip()) for part in parts]
    return values[0] if len(values) == 1 else tuple(values)


def _nested(node: ast.expr) -> Any:
    """Reads brackets as Python does, except that a word needs no quotes. Nothing is evaluated."""
    match node:
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_nested, items))
        case ast.Call(ast.Name(word), items, []):
            return (word, *map(_nested, items))
        case ast.Constant(str(word)):
            return word
        case ast.Constant() | ast.Name() | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant() | ast.Name()):
            return _scalar(ast.unparse(node))
    raise ValueError


def _scalar(text: str) -> Any:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), text)
