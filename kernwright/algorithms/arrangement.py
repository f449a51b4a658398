"""The order in which a kernel should walk the axes of tensors of any rank."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from kernwright.codegen.view import View, Views, merge_where_possible
from kernwright.core.tensor import TensorSpec

#: The axis, of extent 1, of a tensor that would otherwise have none.
UNIT = "unit"


def axis_names(rank: int) -> list[str]:
    return [f"axis{position}" for position in range(rank)]


def ranked_view(name: str, spec: TensorSpec, rank: int | None = None) -> View:
    """Names the axes by position. A higher rank adds leading ones, as broadcasting does."""
    return View.of(name, spec, axis_names(spec.ndim if rank is None else rank))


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
