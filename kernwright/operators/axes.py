"""Tensors of any rank: arguments that name their axes, and the order in which a kernel should walk them."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from kernwright.codegen.view import View, Views, merge_where_possible
from kernwright.core.errors import invalid
from kernwright.core.problem import Pick
from kernwright.core.tensor import TensorSpec
from kernwright.operators.arguments import plain
from kernwright.operators.images import EDGES

#: The axis, of extent 1, of a tensor that would otherwise have none.
UNIT = "unit"


def axis_names(rank: int) -> list[str]:
    return [f"axis{position}" for position in range(rank)]


def ranked_view(name: str, spec: TensorSpec, rank: int | None = None) -> View:
    """Names the axes by position. A higher rank adds leading ones, as broadcasting does."""
    return View.of(name, spec, axis_names(spec.ndim if rank is None else rank))


def checked_axis(argument: str, value: Any, rank: int) -> int:
    value = plain(value)
    if type(value) is not int or not -rank <= value < rank:
        raise invalid(argument, value, f"a whole number from {-rank} to {rank - 1}" if rank else "x to have an axis")
    return value % rank


def checked_axes(argument: str, value: Any, rank: int) -> tuple[int, ...]:
    value = plain(value)
    given = value if isinstance(value, tuple) else (value,)
    axes = tuple(axis % rank for axis in given if type(axis) is int and -rank <= axis < rank)
    if len(set(axes)) < len(given):
        raise invalid(argument, value, f"distinct axes of x, which has {rank}")
    return axes


def per_axis(argument: str, value: Any, rank: int) -> tuple[Any, ...]:
    value = plain(value)
    given = value if isinstance(value, tuple) else (value,)
    if len(given) != rank:
        raise invalid(argument, value, f"one value for each of the {rank} axes of x")
    return given


def arranged(views: Views, guide: str, pinned: Collection[str] = ()) -> Views:
    """Orders the axes as the view `guide` has them in memory, slowest first, and merges all that every view allows.

    Axes of extent 1 are dropped, though one always remains. `pinned` axes are neither dropped nor merged.
    """
    axes = views[guide].axes
    order = [name for name, axis in axes.items() if axis.extent != 1 or name in pinned]
    order.sort(key=lambda name: -(abs(axes[name].stride) or math.inf) if axes[name].extent > 1 else -math.inf)
    views = {key: _ordered(view, order) for key, view in views.items()}
    for outer, inner in itertools.pairwise(order):
        if outer not in pinned and inner not in pinned:
            views = merge_where_possible(views, (outer, inner), inner) or views
    return views if order else {key: view.bounded(UNIT, 1) for key, view in views.items()}


def innermost(view: View) -> str:
    """The axis along which elements lie closest together."""
    spread = {name: abs(axis.stride) for name, axis in reversed(list(view.axes.items())) if axis.extent > 1}
    return min(spread, key=lambda name: spread[name] or math.inf, default=list(view.axes)[-1])


def _ordered(view: View, order: Sequence[str]) -> View:
    return replace(view, axes={name: view.axes[name] for name in order if name in view.axes})


def example_shape(pick: Pick, lowest_rank: int = 1) -> tuple[int, ...]:
    rank = pick([rank for rank in (0, 1, 2, 2, 3, 3, 4, 4, 5) if rank >= lowest_rank])
    return tuple(pick(EDGES if axis >= rank - 2 else EDGES[:5]) for axis in range(rank))
