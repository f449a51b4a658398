"""Updates a copy of a tensor at indices: what ONNX's ScatterND and ScatterElements come down to."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.arrangement import ranked_view
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.copying import Crosswise, plain_copy
from kernwright.algorithms.movement import EXAMPLE_TYPES, MoveTiles
from kernwright.algorithms.sorting import LONGEST_ROW, Sort, record_context, usual_sort
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import unflattened
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F16, S32, HostArray, unsigned
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, apply, load
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, check_movable, check_shape, choice, require
from kernwright.operators.common.indices import PART, Indexing, example_indexing, random_bits
from kernwright.operators.common.lines import EXAMPLE_NUMBERS, check_numbers

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Scatter(Op):
    """out[p, *indices[p, j, q, :], q] takes in updates[p, j, q], in order of j. An index out of range is dropped.

    Each step of a reduction rounds to the tensor's type.
    """

    name = "scatter"
    tensors = ("x", "indices", "updates")

    def problem(
        self, x: TensorSpec, indices: TensorSpec, updates: TensorSpec, *, axis: Any, reduction: Any = "none"
    ) -> Problem:
        reduction = choice("reduction", reduction, ("none", *_REDUCTIONS))
        (check_movable if reduction == "none" else check_numbers)("x", require("x", x))
        indexing = Indexing.checked(x, indices, axis)
        around, axis = indexing.around, indexing.axis
        shape = (*around[:axis], indices.shape[axis], *around[axis + 1 :])
        if indexing.shape != shape:
            raise invalid("the shape of indices", indices.shape, f"(*I, k), where I broadcasts to {shape}")
        if max(indexing.positions, shape[axis]) > LONGEST_ROW:
            raise invalid("the shapes of x and indices", (x.shape, indices.shape), "at most 2**30 positions and tuples")
        check_dtype("updates", require("updates", updates), [x.dtype])
        check_shape("updates", updates, shape, "that of x with the indexed axes replaced by the number of tuples")
        inputs = {"x": x, "indices": indices, "updates": updates}
        return Problem(self, inputs, TensorSpec(x.shape, x.dtype), {"axis": axis, "reduction": reduction})

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        indexing, y = Indexing.of(problem), inputs["x"].copy()
        wrapped = indexing.wrapped(inputs["indices"])
        inside = np.broadcast_to(((wrapped >= 0) & (wrapped < list(indexing.indexed.values()))).all(-1), indexing.shape)
        targets = np.ravel_multi_index([axis[inside] for axis in indexing.coordinates(wrapped)], y.shape)
        updates, bits = inputs["updates"][inside], unsigned(y.itemsize)
        if problem.params["reduction"] == "none":
            hit, last = np.unique(targets[::-1], return_index=True)
            y.reshape(-1).view(bits)[hit] = updates.view(bits)[::-1][last]
        else:
            with np.errstate(all="ignore"):
                _REDUCTIONS[problem.params["reduction"]].at(y.reshape(-1), targets, updates)
        return y

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        in_order = InOrder(problem)
        parallel = Winners(problem) if problem.params["reduction"] == "none" else Sorted(problem)
        # The parallel forms take more launches, which pay once a few work-items would have a long way to go.
        lines = math.prod(in_order.extents.values()) // max(in_order.count, 1)

        serial = not knobs.lockstep(device) or in_order.count <= 16 or lines >= knobs.enough_items(device)
        return (in_order, parallel) if serial else (parallel, in_order)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [problem.params["reduction"], f"n{problem.inputs['updates'].shape[problem.params['axis']]}"]

    def kinship(self, problem: Problem) -> Any:
        own = InOrder(problem)
        return [problem.output.itemsize, problem.params["reduction"], bool(own.along), own.count.bit_length()]

    def tolerance(self, problem: Problem) -> float:
        return 0.0 if problem.params["reduction"] == "none" else super().tolerance(problem)

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        indexing, reduction = Indexing.of(problem), problem.params["reduction"]

        def values(spec: TensorSpec) -> HostArray:
            if reduction == "none":
                return random_bits(spec, rng)
            if reduction == "mul" and spec.dtype.kind == "f":
                # Powers of two, and few enough other than 1 that no product leaves the type's range.
                share = min(1.0, 4 * indexing.positions / max(indexing.shape[indexing.axis], 1))
                powers = rng.choice((-1.0, 1.0), spec.shape) * (rng.random(spec.shape) < share)
                return np.asarray(rng.choice((-1, 1), spec.shape) * 2**powers, spec.dtype)
            if spec.dtype == F16:
                # Sums of these are exact, however a device rounds to half.
                return np.asarray(rng.integers(-16, 17, spec.shape) / 8, F16)
            return random_array(spec, rng)

        x, updates = values(problem.inputs["x"]), values(problem.inputs["updates"])
        return {"x": x, "indices": indexing.random_indices(rng), "updates": updates}

    def example(self, pick: Pick) -> dict[str, Any]:
        reduction = pick(("none", "none", "none", "add", *_REDUCTIONS))
        dtype = pick((*EXAMPLE_TYPES, "bool") if reduction == "none" else EXAMPLE_NUMBERS)
        indexing = example_indexing(pick, dtype, pick((1, 2, 7, 16, 45, 130)))
        tensors = {"x": indexing.x, "indices": indexing.indices, "updates": TensorSpec(indexing.shape, dtype)}
        return {**tensors, "axis": indexing.axis, "reduction": reduction}


class _Updates(Algorithm):
    """Copies x, and then applies the updates, in vectors along an axis on which the indices do not vary."""

    def __init__(self, problem: Problem) -> None:
        self._indexing, reduction = Indexing.of(problem), problem.params["reduction"]
        self._views = self._indexing.views((OUTPUT, problem.output), ("updates", problem.inputs["updates"]), ["j"])
        for key in (OUTPUT, "updates"):
            view = self._views[key]
            self._views[key] = view.as_bits() if reduction == "none" else replace(view, exact=view.itemsize == 8)
        self._combined = None if reduction == "none" else _combination(problem)
        self.extents = self._views["updates"].extents
        self.count = self.extents["j"]
        last = list(self.extents)[-1]
        self.along = "" if last == "j" or last in self._views["indices"].axes else last
        #: The axes, other than j, on which the indices vary.
        self._rows = {
            name: extent for name, extent in self._views["indices"].extents.items() if name not in ("j", PART)
        }

    @abstractmethod
    def updates(self, device: DeviceInfo, config: Config) -> tuple[list[Buffer], list[Launch]]:
        """The scratch buffers, and the launches after the copy."""

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        target, widths, width = self._views[OUTPUT], [1], 1
        if self.along in target.axes and not target.exact:
            widths = knobs.vector_widths(device, self.extents[self.along])
            width = min(knobs.preferred_width(device, target, self.along), widths[-1])
        size = knobs.preferred_local_size(device, self._grid(width).items)
        space = {"vector_width": widths, "local_size": knobs.local_sizes(device)}
        return Space(space, {"vector_width": width, "local_size": size})

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        scratch, launches = self.updates(device, config) if self.count else ([], [])
        return Plan(buffers_of(problem, *scratch), (_copy(problem, device), *launches))

    def _grid(self, width: int) -> Grid:
        return Grid(self.extents, {self.along: width}, (self.along,) if self.along else ())

    def _context(self) -> dict[str, Any]:
        sizes = {"indexed": self._indexing.indexed, "target_count": self._indexing.positions, "count": self.count}
        return {**record_context(2), **sizes, "unflattened": unflattened}

    def _applied(self, name: str, device: DeviceInfo, config: Config, more: Views, **context: Any) -> Launch:
        width = config["vector_width"]
        context.update(self._context(), lanes=Lanes(self.along, width), combined=self._combined, order=self.name)
        tiling = Tiling("ops/scatter.jinja", {**more, **self._views}, self._grid(width), width, context)
        return tiling.launch(name, device, config["local_size"])

    def _spans(self, device: DeviceInfo) -> list[range]:
        """All of j, in as many parts as keep a loop over one within the device's limit."""
        most = device.max_loop_steps - 1 if device.max_loop_steps else self.count
        return [range(first, min(first + most, self.count)) for first in range(0, self.count, most)]


class InOrder(_Updates):
    """A work-item applies all the updates of its own line, one after another."""

    name = "in_order"

    def updates(self, device: DeviceInfo, config: Config) -> tuple[list[Buffer], list[Launch]]:
        spans = enumerate(self._spans(device))
        return [], [self._applied(f"scatter{number or ''}", device, config, {}, span=span) for number, span in spans]

    def _grid(self, width: int) -> Grid:
        return super()._grid(width).with_extents({"j": 1})


class Winners(_Updates):
    """An atomic maximum finds the last update of each position, and only that one is stored."""

    name = "winners"

    def updates(self, device: DeviceInfo, config: Config) -> tuple[list[Buffer], list[Launch]]:
        table = Buffer("winners", "scratch", TensorSpec((*self._rows.values(), self._indexing.positions), S32))
        views = {"indices": self._views["indices"], "winners": View.of(table.name, table.spec, [*self._rows, "target"])}
        grid = Grid({name: extent for name, extent in self.extents.items() if name in (*self._rows, "j")})
        # The exchange gives each entry that is used a valid start, so the table need not be cleared.
        claims = [
            Tiling("ops/scatter_claim.jinja", views, grid, 1, {**self._context(), "function": function}).launch(
                f"scatter_{function}", device, None
            )
            for function in ("exchange", "max")
        ]
        return [table], [*claims, self._applied("scatter", device, config, views)]


class Sorted(_Updates):
    """Sorts the updates by position. The work-item at the first of a position's updates folds them all in."""

    name = "sorted"

    def updates(self, device: DeviceInfo, config: Config) -> tuple[list[Buffer], list[Launch]]:
        views = {"indices": self._views["indices"]}
        sort = Sort("scatter", self._rows, self.count, self.count, "ops/scatter_keys.jinja", views, self._context())
        scratch, launches, records = usual_sort(sort, device)
        for number, span in enumerate(self._spans(device)):
            launches.append(self._applied(f"scatter{number or ''}", device, config, {"records": records}, span=span))
        return scratch, launches


def _combination(problem: Problem) -> Expr:
    dtype = problem.output.dtype
    combined = apply(problem.params["reduction"], load("held", dtype), load("update", dtype))
    return apply("round_to_half", combined) if dtype == F16 else combined


def _copy(problem: Problem, device: DeviceInfo) -> Launch:
    movement = plain_copy(ranked_view("x", problem.inputs["x"]), ranked_view(OUTPUT, problem.output))
    for tiles in (Crosswise(movement), MoveTiles(movement)):
        if (space := tiles.space(problem, device)) and (config := space.nearest()):
            return tiles.tiling(problem, config).launch("scatter_copy", device, config["local_size"])
    raise AssertionError("a work-item can always move one element")
