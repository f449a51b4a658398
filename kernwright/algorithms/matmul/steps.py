"""Plans of several launches: the copies that come before a product, and the sum that comes after a split one."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.matmul.form import Axes, Operand, Product
from kernwright.algorithms.movement import Movement, panel_movement
from kernwright.algorithms.packing import general_packing
from kernwright.algorithms.tiling import Tiling, aliased_inputs
from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.grid import Grid
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import OUTPUT, Problem
from kernwright.core.tensor import TensorSpec


class Steps:
    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        self.problem, self.device = problem, device
        self.buffers: list[Buffer] = []
        self.launches: list[Launch] = []
        self._constants = {*problem.constants, *problem.tables}
        self._stage = ""

    def plan(self) -> Plan:
        return Plan(buffers_of(self.problem, *self.buffers), tuple(self.launches))

    def is_constant(self, view: View) -> bool:
        return view.name in self._constants

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Keeps the kernels and the partial sums of a further product apart from those of the main one."""
        self._stage = name
        yield
        self._stage = ""

    def temporary(self, name: str, axes: Axes, dtype: Any, source: View | None = None) -> View:
        """A dense buffer. One that is made from a constant `source` alone is constant too, and is written once."""
        spec = TensorSpec(axes.values(), dtype)
        if source is not None and source.name in self._constants:
            self._constants.add(name)
        self.buffers.append(Buffer(name, "prepared" if name in self._constants else "scratch", spec))
        return View.of(name, spec, list(axes))

    def run(self, stage: str, tiling: Tiling, local_size: int | None = None, epilogue: Epilogue | None = None) -> None:
        target = tiling.views[OUTPUT].name
        aliased = aliased_inputs(self.problem) if target == OUTPUT else ()
        name = "_".join(filter(None, (self.problem.op.name, self._stage, stage)))
        self.launches.append(tiling.launch(name, self.device, local_size, epilogue, aliased, target in self._constants))

    def run_groups(
        self,
        template: str,
        product: Product,
        groups: int,
        size: int,
        width: int,
        in_subgroups: bool = False,
        **context: Any,
    ) -> None:
        """Adds the product itself, as a kernel whose work-items share local memory."""
        context["product"] = product
        spec = KernelSpec(self.problem.op.name, template, product.views, groups * size, size, width, context)
        aliased = aliased_inputs(self.problem) if product.outputs[OUTPUT].name == OUTPUT else ()
        spec = replace(spec, epilogue=product.epilogue, aliased=aliased, cooperative=True, subgroups=in_subgroups)
        self.launches.append(render(spec, self.device))

    def run_together(
        self, template: str, views: Views, groups: int, size: int, width: int, context: Mapping[str, Any]
    ) -> None:
        """As `run_groups`, for a kernel that computes the whole problem and is more than one product."""
        spec = KernelSpec(self.problem.op.name, template, views, groups * size, size, width, context)
        self.launches.append(render(replace(spec, epilogue=self.problem.epilogue, cooperative=True), self.device))

    def move(self, movement: Movement) -> None:
        """Adds a copy, with its untuned config: it is a small part of the whole."""
        if self.is_constant(movement.target) and (general := general_packing(movement, self.device)):
            self.launches.append(general[0])
            self.buffers.append(general[1])
            return
        config = movement.space(self.device).nearest()
        assert config is not None
        self.run(
            f"make_{movement.target.name}", movement.tiling(config["vector_width"], config["run"], config["repeat"])
        )

    def packed(self, product: Product, operand: Operand, cut: str, size: int) -> Operand:
        """Copies an operand whose axes are the product's own into contiguous panels of `size` along `cut`."""
        view = operand.view
        outer = {name: extent for name, extent in view.extents.items() if name != cut and name not in product.depth}
        axes = {**outer, "panel": ceil_div(view.axes[cut].extent, size), **product.depth, "lane": size}
        panels = self.temporary(f"{view.name}_panels", axes, view.dtype, view)
        self.move(panel_movement(view, cut, panels))
        return _in_panels(operand, panels, cut, size)

    def chunked(self, operand: Operand, cut: str, size: int) -> Operand:
        """Copies an operand so that every `size` elements along an axis of its view are one aligned piece."""
        view = operand.view
        order = sorted(view.axes, key=lambda name: -abs(view.axes[name].stride))
        axes = {"panel" if name == cut else name: view.axes[name].extent for name in order}
        axes.update(panel=ceil_div(axes["panel"], size), lane=size)
        chunks = self.temporary(f"{view.name}_chunks", axes, view.dtype, view)
        self.move(panel_movement(view, cut, chunks))
        return _in_panels(operand, chunks, cut, size)

    def padded(self, product: Product, operand: Operand) -> Operand:
        """Copies an operand with the zeros around it that the product reads, so that its loads need no tests."""
        every = {**product.batches, **product.rows, **product.columns, **product.depth}
        first: Any = operand.at(product.corner)
        last: Any = operand.at({name: extent - 1 for name, extent in every.items()})
        view = operand.view
        if all(first[name] >= 0 and last[name] < axis.extent for name, axis in view.axes.items()):
            return operand
        order = sorted(view.axes, key=lambda name: -abs(view.axes[name].stride))
        extents = {name: last[name] - first[name] + 1 for name in order}
        batches, m, _, k = product.sizes
        if math.prod(extents.values()) > 4 * max(batches * m * k, math.prod(view.extents.values())):
            return operand  # A long stride or dilation steps over most of the zeros, which might not fit in memory.
        copy = self.temporary(f"{view.name}_padded", extents, view.dtype)

        def shifted(at: Point, sign: int = 1) -> Point:
            return {name: at[name] + sign * first[name] for name in order}

        self.move(Movement(view.as_bits(), copy.as_bits(), copy.extents, {}, shifted))
        return Operand(copy, lambda at: shifted(operand.at(at), -1))

    @contextlib.contextmanager
    def split(self, product: Product, splits: int, granule: int = 1) -> Iterator[Product]:
        """Gives a product in which each part of the depth is a batch of its own, and afterwards adds the parts up.

        They are added in a fixed order, and not by atomics, so that results are the same from run to run.
        """
        if splits == 1:
            yield product
            return
        axis = product.depth_axis
        part = round_up(ceil_div(product.depth[axis], splits), granule)
        splits = ceil_div(product.depth[axis], part)
        kept = {**product.batches, **product.rows, **product.columns}
        partial = self.temporary(f"{self._stage}_partial".lstrip("_"), {"split": splits, **kept}, product.sum_type)

        def in_part(operand: Operand) -> Operand:
            return replace(operand, at=lambda at: operand.at({**at, axis: at["split"] * part + at[axis]}))

        batches, depth = {"split": splits, **product.batches}, {**product.depth, axis: part}
        left, right = in_part(product.left), in_part(product.right)
        parts = Product(batches, product.rows, product.columns, depth, left, right, {OUTPUT: partial}, Epilogue())
        yield replace(parts, dot=product.dot)

        along = product.column_axis
        width = knobs.preferred_width(self.device, partial, along)
        if knobs.lockstep(self.device) and partial.span < splits * width * knobs.enough_items(self.device) // 4:
            width = 1
        views, context = {"partial": partial, **product.outputs}, {"lanes": Lanes(along, width), "splits": splits}
        tiling = Tiling("matmul/sum_parts.jinja", views, Grid(kept, {along: width}, (along,)), width, context)
        self.run("sum_parts", tiling, epilogue=product.epilogue)


def _in_panels(operand: Operand, panels: View, cut: str, size: int) -> Operand:
    def at(point: Point) -> Point:
        own = operand.at(point)
        return {**own, "panel": own[cut] // size, "lane": own[cut] % size}

    return Operand(panels, at)
