"""Staging through local memory.

Rows that are short or odd in length rule out wide accesses, but a run of whole planes is contiguous. A group copies
such a run in 16-byte pieces, and its work-items then pick from the copy whatever they need.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kernwright.codegen.grid import Coordinates
from kernwright.codegen.index import Index
from kernwright.codegen.view import Axis, View
from kernwright.core.tensor import MAX_ALIGNMENT

#: The axis that counts elements along the contiguous run.
RUN = "run"


@dataclass(frozen=True)
class Stage:
    """A box of a tensor and its copy in local memory: one or more contiguous runs of the same length."""

    #: The tensor with the run as one axis, and the axes that place the box.
    outer: View
    #: The copy, by the same axes as `outer`.
    flat: View
    #: The copy, by the tensor's own axes.
    local: View
    #: The position of each run.
    runs: tuple[dict[str, int], ...]
    origin: Coordinates
    length: int
    #: The elements in one piece of the copy.
    width: int


def contiguous_run(view: View, box: Mapping[str, int]) -> tuple[list[str], int]:
    """The axes along which a box is contiguous, from the innermost, and the number of elements that they span."""
    axes, length = [], 1
    for name, axis in sorted(view.axes.items(), key=lambda item: abs(item[1].stride)):
        if axis.extent == 1:
            continue
        if axis.stride != length:
            break
        axes.append(name)
        length *= box.get(name, axis.extent)
        if box.get(name, axis.extent) != axis.extent:
            break
    return axes, length


def stage(view: View, box: Mapping[str, int], origin: Coordinates, max_width: int) -> Stage:
    """`box` gives the extent on the axes where it is not the whole, and `origin` where it starts on them."""
    counts = {name: box.get(name, axis.extent) for name, axis in view.axes.items()}
    origin = {name: at for name, at in origin.items() if name in view.axes}
    inner, length = contiguous_run(view, box)
    strides = {name: view.axes[name].stride for name in inner}
    runs: list[dict[str, int]] = [{}]
    for name in reversed([name for name in view.axes if name not in inner]):
        strides[name] = length * len(runs)
        runs = [{**run, name: position} for position in range(counts[name]) for run in runs]

    def mirror(axes: Mapping[str, Axis]) -> View:
        return replace(view, name=f"{view.name}_local", axes=axes, alignment=MAX_ALIGNMENT, local=True, origin=origin)

    # The outermost axis of the run still places the box, so it stays, but no longer counts as extent in the copy.
    placing = {name: axis for name, axis in view.axes.items() if name not in inner or name in origin}
    outer = replace(view, axes={**placing, RUN: Axis(length, 1)})
    flat = mirror(
        {**{name: Axis(counts[name], strides[name]) for name in placing if name not in inner}, RUN: Axis(length, 1)}
    )
    local = mirror({name: Axis(counts[name], strides[name]) for name in view.axes})
    start = sum((at * view.axes[name].stride for name, at in origin.items()), Index())
    starts = (sum(view.axes[name].stride * position for name, position in run.items()) for run in runs)
    width = math.gcd(start.multiple, *starts, length, view.alignment // view.itemsize, max_width)
    return Stage(outer, flat, local, tuple(runs), origin, length, width)
