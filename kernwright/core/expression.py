"""A small typed expression graph. It says what an epilogue, a prologue, an elementwise kernel or a row kernel computes.

Every float in it is f32, whatever type it is stored in. Equal expressions are one object, so comparing two is quick
and common subexpressions are shared without a pass to find them.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.core.dtypes import BOOL, F16, F32, DType, HostArray
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.core.functions import FUNCTIONS, REDUCTIONS

LOAD, CONSTANT, CAST, SELECT = "load", "constant", "cast", "select"

_known: "weakref.WeakValueDictionary[Any, Expr]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Expr:
    """Make one with `load`, `constant`, `apply`, `cast`, `select` or the arithmetic operators."""

    __slots__ = ("__weakref__", "dtype", "function", "operands", "value")
    function: str
    dtype: DType
    operands: tuple["Expr", ...]
    #: The name that a load reads, or the number of a constant.
    value: Any

    def __new__(cls, function: str, dtype: DType, operands: tuple["Expr", ...] = (), value: Any = None) -> "Expr":
        key = function, dtype, operands, repr(value)
        with _lock:
            if (node := _known.get(key)) is None:
                node = _known[key] = super().__new__(cls)
                node.function, node.dtype, node.operands, node.value = function, dtype, operands, value
            return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.function, self.dtype, self.operands, self.value)

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.operands))})" if self.operands else str(self.value)

    @property
    def is_reduction(self) -> bool:
        return self.function in REDUCTIONS

    def __add__(self, other: "Operand") -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return apply("mul", other, self)

    def __truediv__(self, other: "Operand") -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return apply("div", other, self)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __lt__(self, other: "Operand") -> "Expr":
        return apply("less", self, other)

    def __gt__(self, other: "Operand") -> "Expr":
        return apply("less", other, self)

    def __and__(self, other: "Operand") -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: "Operand") -> "Expr":
        return apply("or", self, other)

    def __xor__(self, other: "Operand") -> "Expr":
        return apply("xor", self, other)

    def __invert__(self) -> "Expr":
        return apply("not", self)


#: A plain number takes the type of the operands beside it.
Operand = Expr | float


def computed_type(dtype: DType) -> DType:
    """The type that values of a tensor have in an expression."""
    if dtype in (F16, F32):
        return F32
    if dtype.kind not in "iub":
        raise UnsupportedError(f"kernels compute in float32, float16, bool and integers, but not in {dtype.name}")
    return dtype


def load(name: str, dtype: DType = F32) -> Expr:
    return Expr(LOAD, computed_type(dtype), value=name)


def constant(value: Any, dtype: DType = F32) -> Expr:
    dtype = computed_type(dtype)
    return Expr(CONSTANT, dtype, value=float(value) if dtype == F32 else np.array(value, dtype).item())


def apply(function: str, *operands: Operand) -> Expr:
    known = FUNCTIONS.get(function) or REDUCTIONS[function]
    typed = of_one_type(operands)
    if len(typed) != known.arity or typed[0].dtype.kind not in known.kinds:
        raise UnsupportedError(f"{function} is not defined for {len(typed)} operands of type {typed[0].dtype.name}")
    return Expr(function, BOOL if known.is_test else typed[0].dtype, typed)


def cast(x: Expr, dtype: DType) -> Expr:
    """As in C: floats are cut toward zero, and integers wrap around. Anything but zero is true."""
    dtype = computed_type(dtype)
    return x if x.dtype == dtype else Expr(CAST, dtype, (x,))


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    if condition.dtype != BOOL:
        raise invalid("the type of a condition", condition.dtype.name, "bool")
    choices = of_one_type((then, otherwise))
    return Expr(SELECT, choices[0].dtype, (condition, *choices))


def of_one_type(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    types = list(dict.fromkeys(operand.dtype for operand in operands if isinstance(operand, Expr))) or [F32]
    if len(types) > 1:
        raise invalid("the types of the operands", [dtype.name for dtype in types], "one type")
    return tuple(operand if isinstance(operand, Expr) else constant(operand, types[0]) for operand in operands)


def nodes_of(roots: Iterable[Expr]) -> list[Expr]:
    """Each node once, after its operands."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for operand in node.operands:
                visit(operand)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def loads_of(roots: Iterable[Expr]) -> dict[str, Expr]:
    return {node.value: node for node in nodes_of(roots) if node.function == LOAD}


def reduces(roots: Iterable[Expr]) -> bool:
    return any(node.is_reduction for node in nodes_of(roots))


def rewritten(roots: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Offers each node to the rule, after its operands have been rewritten. None leaves it as it is."""
    done: dict[Expr, Expr] = {}
    for node in nodes_of(roots):
        rebuilt = Expr(node.function, node.dtype, tuple(map(done.__getitem__, node.operands)), node.value)
        done[node] = rule(rebuilt) or rebuilt
    return [done[root] for root in roots]


def substituted(roots: Sequence[Expr], values: Mapping[str, Expr]) -> list[Expr]:
    """Puts expressions in the place of the loads of these names."""
    return rewritten(roots, lambda node: values.get(node.value) if node.function == LOAD else None)


Disturb = Callable[[Expr, HostArray], HostArray]


def undisturbed(node: Expr, value: HostArray) -> HostArray:
    return value


def evaluate(
    roots: Sequence[Expr],
    arrays: Mapping[str, Any],
    shape: Sequence[int] = (),
    axes: Sequence[int] = (),
    disturb: Disturb = undisturbed,
) -> list[HostArray]:
    """The reference, with floats in float64. Reductions run over `axes` of their operands, broadcast to `shape`.

    `disturb` may change each intermediate value, to show how much rounding would matter.
    """
    nodes = nodes_of(roots)
    last_use = {operand: node for node in nodes for operand in node.operands if operand not in roots}
    values: dict[Expr, HostArray] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            value = _value(node, [values[operand] for operand in node.operands], arrays, tuple(shape), tuple(axes))
            values[node] = disturb(node, np.asarray(value, np.float64 if node.dtype == F32 else node.dtype))
            for operand in {operand for operand in node.operands if last_use.get(operand) is node}:
                del values[operand]
    return [values[root] for root in roots]


def _value(
    node: Expr, operands: list[HostArray], arrays: Mapping[str, Any], shape: tuple[int, ...], axes: tuple[int, ...]
) -> Any:
    if node.function == LOAD:
        return arrays[node.value]
    if node.function == CONSTANT:
        return np.float32(node.value) if node.dtype == F32 else node.value
    if node.function == CAST:
        return operands[0].astype(np.float32 if node.dtype == F32 else node.dtype)
    if node.function == SELECT:
        return np.where(operands[0], operands[1], operands[2])
    if node.is_reduction:
        return REDUCTIONS[node.function].evaluate(np.broadcast_to(operands[0], shape), axes)
    return FUNCTIONS[node.function].evaluate(*operands)


def to_json(roots: Sequence[Expr]) -> dict[str, Any]:
    """Each step is a function, a type, and either a value or the positions of earlier steps."""
    positions = {node: position for position, node in enumerate(nodes_of(roots))}

    def step(node: Expr) -> list[Any]:
        value = repr(node.value) if isinstance(node.value, float) and not math.isfinite(node.value) else node.value
        return [node.function, node.dtype.name, *(map(positions.get, node.operands) if node.operands else [value])]

    return {"steps": list(map(step, positions)), "results": [positions[root] for root in roots]}


def from_json(data: Mapping[str, Any]) -> list[Expr]:
    """Goes through the checked constructors, since what is stored ends up in a kernel's source."""
    nodes: list[Expr] = []
    for function, name, *rest in data["steps"]:
        if function == LOAD and not (rest[0].isascii() and rest[0].isidentifier()):
            raise invalid("the name of an operand", rest[0], "an identifier")
        if function in (LOAD, CONSTANT):
            nodes.append((load if function == LOAD else constant)(rest[0], np.dtype(name)))
            continue
        operands = [nodes[position] for position in rest]
        if function == CAST:
            nodes.append(cast(operands[0], np.dtype(name)))
        else:
            nodes.append(select(*operands) if function == SELECT else apply(function, *operands))
    return [nodes[position] for position in data["results"]]
