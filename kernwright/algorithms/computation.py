"""Expressions over views, which is all that an elementwise kernel or a row kernel needs to know."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import UNIT, arranged
from kernwright.codegen.view import Axis, View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F16, S32
from kernwright.core.expression import CAST, Expr, cast, loads_of, nodes_of, reduces

_DOMAIN, _REDUCED = "the domain", "the reduced axes"


@dataclass(frozen=True)
class Computation:
    """At every point of `extents`, each result goes to the view of its name. A view broadcasts over axes it lacks."""

    #: The kernel's name.
    name: str
    views: Views
    results: Mapping[str, Expr]
    #: The view that sets the order of the walk, with every axis. The slowest comes first.
    guide: View
    reduced: tuple[str, ...]

    @staticmethod
    def of(
        name: str, views: Views, results: Mapping[str, Expr], extents: Mapping[str, int], reduced: Collection[str] = ()
    ) -> "Computation":
        """Orders and merges the axes. Reductions follow the memory of their largest operand, others the output's."""
        results = {key: _as_stored(result, views[key]) for key, result in results.items()}
        operands = loads_of(results.values())
        views = {key: views[key].broadcast() for key in (*operands, *results)}
        for key, node in (*operands.items(), *results.items()):
            views[key] = replace(views[key], exact=node.dtype.itemsize == 8)
        reducing = reduces(results.values())
        main = max((views[key] for key in (operands if reducing and operands else results)), key=_size)
        domain = {axis: Axis(extent, main.axes.get(axis, Axis(1, 0)).stride) for axis, extent in extents.items()}
        # A view that has the reduced axes alone keeps them from being merged with the others.
        apart = replace(main, axes={axis: Axis(extents[axis], 0) for axis in reduced if reducing})
        views = arranged({**views, _DOMAIN: replace(main, axes=domain), _REDUCED: apart}, _DOMAIN)
        guide, swept = views.pop(_DOMAIN), tuple(axis for axis in views.pop(_REDUCED).axes if axis != UNIT)
        if reducing and not swept:
            guide, swept = guide.bounded("single", 1), ("single",)
        return Computation(name, views, results, guide, swept)

    @property
    def extents(self) -> dict[str, int]:
        return self.guide.extents

    @property
    def operands(self) -> Views:
        return {key: view for key, view in self.views.items() if key not in self.results}

    @property
    def has_pairs(self) -> bool:
        """Whether it computes in 64 bits, which has no vectors."""
        return any(node.dtype.itemsize == 8 for node in nodes_of(self.results.values()))

    def vector_widths(self, device: DeviceInfo, extent: int) -> list[int]:
        return knobs.vector_widths(device, 1 if self.has_pairs else extent)


def _size(view: View) -> int:
    return math.prod(view.extents.values())


def _as_stored(result: Expr, view: View) -> Expr:
    """Leaves out a last conversion that the store makes anyway."""
    if result.function == "round_to_half" and view.dtype == F16:
        return result.operands[0]
    source = result.operands[0] if result.function == CAST and view.itemsize == 8 else None
    fits = source is not None and (source.dtype == S32 or source.dtype.itemsize < 4)
    return cast(source, S32) if source is not None and fits else result
