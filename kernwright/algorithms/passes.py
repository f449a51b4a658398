"""Cuts expressions with reductions into passes over a row. Each pass needs the results of the ones before it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from kernwright.core.expression import Expr, apply, constant, load, loads_of, nodes_of, reduces, rewritten
from kernwright.core.functions import limit

#: The function that joins two partial results of a reduction.
_COMBINED_BY = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}


class Fold(NamedTuple):
    """One reduction: the variable `name` starts as `start`, and takes in `term` of each element by `function`."""

    name: str
    function: str
    start: Expr
    term: Expr


class Pass(NamedTuple):
    #: Values that hold for the whole row, and are worked out once before the pass.
    row_values: Mapping[str, Expr]
    folds: Sequence[Fold]
    #: What the pass stores, by output. Only the last pass has any.
    results: Mapping[str, Expr]

    @property
    def reads(self) -> Collection[str]:
        return loads_of([*(fold.term for fold in self.folds), *self.results.values()])


def innermost_reductions(roots: Sequence[Expr]) -> list[Expr]:
    return [node for node in nodes_of(roots) if node.is_reduction and not reduces(node.operands)]


def passes_of(results: Mapping[str, Expr], varying: Collection[str], length: int) -> list[Pass]:
    """`varying` names the operands that differ along a row, which has `length` elements."""
    roots = rewritten(list(results.values()), lambda node: _as_sums(node, length))
    hoister, passes = Hoister(varying), list[Pass]()
    while reductions := innermost_reductions(roots):
        count = sum(len(earlier.folds) for earlier in passes)
        folds = {node: _fold(node, count + at, hoister(node.operands[0])) for at, node in enumerate(reductions)}
        passes.append(Pass(hoister.take(), list(folds.values()), {}))
        roots = rewritten(roots, {node: load(fold.name, node.dtype) for node, fold in folds.items()}.get)
    last = dict(zip(results, map(hoister, roots), strict=True))
    return [*passes, Pass(hoister.take(), [], last)]


def _fold(reduction: Expr, number: int, term: Expr) -> Fold:
    function, dtype = _COMBINED_BY[reduction.function], reduction.dtype
    start = {"add": 0, "mul": 1}.get(function, limit(dtype, lowest=function == "max"))
    return Fold(f"{reduction.function.removeprefix('reduce_')}{number}", function, constant(start, dtype), term)


def _as_sums(node: Expr, length: int) -> Expr | None:
    """The variance takes a second pass, whose own mean corrects what rounding did to the first."""
    if node.function not in ("mean", "residue", "variance"):
        return None

    def mean(x: Expr) -> Expr:
        return apply("reduce_sum", x) * (1 / length)

    deviation = node.operands[0] - mean(node.operands[0])
    variance = apply(
        "clamp", mean(deviation * deviation) - mean(deviation) * mean(deviation), 0, limit(node.dtype, False)
    )
    return {"mean": mean(node.operands[0]), "residue": mean(deviation), "variance": variance}[node.function]


class Hoister:
    """Gives names to the largest parts of expressions that are the same for the whole row."""

    def __init__(self, varying: Collection[str]) -> None:
        self._varying = set(varying)
        self._names: dict[Expr, str] = {}
        self._taken = 0

    def __call__(self, root: Expr) -> Expr:
        @cache
        def hoisted(node: Expr) -> Expr:
            if not node.operands:
                return node
            if self._varying.isdisjoint(loads_of([node])):
                return load(self._names.setdefault(node, f"row{len(self._names)}"), node.dtype)
            return Expr(node.function, node.dtype, tuple(map(hoisted, node.operands)))

        return hoisted(root)

    def take(self) -> dict[str, Expr]:
        """Those that were named since the last call."""
        fresh, self._taken = list(self._names.items())[self._taken :], len(self._names)
        return {name: node for node, name in fresh}
