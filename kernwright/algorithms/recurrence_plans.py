"""The ways to run a recurrence: a work-group for each sequence, or the whole device for each step.

Templates find every value by its name in a table of views, so the same code serves a value in an input, in local
memory or in scratch. Where there are several launches, the number of the step is such a value too. They can then all
be the same kernel.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.series import ProductSeries, SeriesSteps
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.recurrence import Recurrence, Stage, projection, recurrent_sum
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.kernel import KernelSpec, render
from kernwright.codegen.view import Axis, View, Views
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Buffer, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

_STEP, _LENGTH = "step", "length"
#: The steps along the depth in one pass of a product's loop.
_UNROLL = 4
#: One compute unit of a GPU is believed to take longer over this many bytes of weights than a few launches do.
_MOST_BYTES_FOR_ONE_GROUP = 4 << 20
#: The same for a CPU's core, where the steps are phases of a persistent kernel. More weights outgrow its cache.
_MOST_BYTES_FOR_ONE_CORE = 512 << 10
#: A plan lists every launch, so launches for each step are offered for longer sequences only if nothing else applies.
_MOST_LAUNCHED_STEPS = 1024


def recurrence_algorithms(recurrence: Recurrence, device: DeviceInfo) -> list[Algorithm]:
    problem, extents, in_groups = recurrence.problem, recurrence.extents, SequenceInGroups(recurrence)
    space = in_groups.space(problem, device)
    if extents["t"] > _MOST_LAUNCHED_STEPS and space and space.nearest():
        return [in_groups]
    stepwise: list[Algorithm] = [Stepwise("stepwise", RegisterTiles(), recurrence)]
    if extents["b"] >= 8:
        stepwise.insert(0, Stepwise("stepwise_blocks", LocalBlocks(), recurrence))
    size = problem.inputs["weights"].nbytes // extents["d"]
    if knobs.lockstep(device):
        return [*stepwise, in_groups] if size > _MOST_BYTES_FOR_ONE_GROUP else [in_groups, *stepwise]
    leaves_cores_idle = extents["d"] * extents["b"] < device.cores
    if device.has(Feature.PERSISTENT_KERNELS) and leaves_cores_idle and size > _MOST_BYTES_FOR_ONE_CORE:
        return [*reversed(stepwise), in_groups]
    return [in_groups, *stepwise]


class Transfer(NamedTuple):
    """Copies one value. Without a source it sets it to zero."""

    name: str
    source: View | None
    target: View


class Places:
    """Where the values of a recurrence lie in the problem's tensors, and in scratch. Axes are t, d, b and j."""

    def __init__(self, recurrence: Recurrence) -> None:
        problem, size = recurrence.problem, recurrence.extents["j"]
        self.recurrence, inputs = recurrence, problem.inputs
        self.units = {axis: recurrence.extents[axis] for axis in "dbj"}
        x, gates = View.of("x", inputs["x"], "tbdj"), [gate for stage in recurrence.stages for gate in stage.gates]
        self.projections = {projection(gate): _part(x, "j", gate * size, size) for gate in gates}
        self.first = {name: View.of(name, inputs[name], "dbj") for name in recurrence.states if name in inputs}
        lasts = (View.of(name, spec, "dbj") for name, spec in problem.more_outputs.items())
        self.last = dict(zip(recurrence.states, lasts, strict=True))
        self.constants = {_LENGTH: View.of("lengths", inputs["lengths"], "b")} if "lengths" in inputs else {}
        for name, parts in recurrence.vectors.items():
            view = View.of(name, inputs[name], "dj")
            self.constants.update({part: _part(view, "j", at * size, size) for at, part in enumerate(parts)})
        # The constants are copied to scratch too, so that a step needs no more than the four buffers of any device.
        names = [*recurrence.variables, _STEP, *self.constants]
        self.scratch = Buffer("state", "scratch", TensorSpec((*list(self.units.values())[:2], len(names) * size)))
        state = View.of("state", self.scratch.spec, "dbj")
        self.saved = {name: _part(state, "j", at * size, size) for at, name in enumerate(names)}

    def weights(self, stage: Stage) -> View:
        view, size = (
            View.of("weights", self.recurrence.problem.inputs["weights"], ("d", "k", "column")),
            self.units["j"],
        )
        return _part(view, "column", stage.gates.start * size, len(stage.gates) * size)

    def sums(self, stage: Stage, product: View) -> Views:
        """Each gate's part of a stage's product."""
        size, view = self.units["j"], product.renamed(column="j")
        return {recurrent_sum(gate): _part(view, "j", at * size, size) for at, gate in enumerate(stage.gates)}

    def lanes(self, device: DeviceInfo) -> Lanes:
        """For the cell. Where buffers are counted, each further width at which one is read counts as another."""
        scalar = knobs.lockstep(device) or device.max_buffers
        return Lanes("j", 1 if scalar else math.gcd(self.units["j"], device.native_vector_width))

    def views(self, *more: View) -> Views:
        """One for each buffer that a kernel may use."""
        problem = self.recurrence.problem
        tensors = {**problem.inputs, self.scratch.name: self.scratch.spec, **problem.outputs}
        views = {name: View(name, spec.dtype, {}, spec.alignment) for name, spec in tensors.items()}
        return {**{view.name: view for view in more}, **views, OUTPUT: View.of(OUTPUT, problem.output, "tdbj")}

    def add_start(self, steps: Steps) -> None:
        """Fills the scratch. That takes two launches where a kernel may have few buffers."""
        steps.buffers.append(self.scratch)
        sources = {**self.constants, **self.first}
        names = [*self.constants, *self.recurrence.variables, _STEP]
        transfers = [Transfer(name, sources.get(name), self.saved[name]) for name in names]
        buffers = len({view.name for view in sources.values()}) + 1
        cut = len(self.constants) if 0 < steps.device.max_buffers < buffers else 0
        if cut:
            self._add_transfers(steps, "constants", transfers[:cut], self.constants)
        self._add_transfers(steps, "start", transfers[cut:], self.constants)

    def add_end(self, steps: Steps) -> None:
        transfers = [Transfer(name, self.saved[name], view) for name, view in self.last.items()]
        self._add_transfers(steps, "end", transfers, {})

    def _add_transfers(self, steps: Steps, name: str, transfers: Sequence[Transfer], places: Views) -> None:
        self.add_for_each_unit(steps, name, "recurrence/transfer.jinja", {"transfers": transfers, "places": places})

    def add_for_each_unit(self, steps: Steps, name: str, template: str, context: Mapping[str, Any]) -> None:
        lanes = self.lanes(steps.device)
        views = self.views(*context["places"].values())
        context = {**context, "recurrence": self.recurrence, "lanes": lanes}
        steps.run(name, Tiling(template, views, Grid(self.units, {"j": lanes.width}), lanes.width, context))


def _part(view: View, axis: str, first: int, count: int) -> View:
    skipped = first * view.axes[axis].stride
    axes = {**view.axes, axis: Axis(count, view.axes[axis].stride)}
    alignment = math.gcd(view.alignment, skipped * view.itemsize)
    return replace(view, axes=axes, start=view.start + skipped, alignment=alignment)


class SequenceInGroups(Algorithm):
    """A group takes `rows` sequences of one direction from end to end, with their state in local memory.

    In a product, a work-item sums `columns` vectors over one of `slices` parts of the depth.
    """

    name = "sequence"

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence, self._places = recurrence, Places(recurrence)
        self._size = recurrence.extents["j"]
        self._columns = [len(stage.gates) * self._size for stage in recurrence.stages]

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        lockstep, extents, common = knobs.lockstep(device), self._recurrence.extents, math.gcd(*self._columns)
        widths = [width for width in knobs.vector_widths(device, common) if common % width == 0]
        sizes = [size for size in ((32, 64, 128, 256, 512) if lockstep else (1, 8)) if size <= device.max_local_size]
        space = {
            "vector_width": widths,
            "columns": [1] if lockstep else [1, 2, 3, 4, 8],
            "rows": [rows for rows in (1, 2, 4) if rows <= extents["b"]],
            "slices": [count for count in (1, 2, 4, 8, 16) if count == 1 or (lockstep and 4 * count <= self._size)],
            "local_size": sizes or [device.max_local_size],
        }

        def allows(config: Config) -> bool:
            tile, groups = config["vector_width"] * config["columns"], self._grid(config).items
            sums = config["rows"] * (tile if lockstep else config["columns"])
            floats = config["rows"] * (config["slices"] * max(self._columns) + self._size * len(variables))
            return bool(
                common % tile == 0
                # A GPU refuses the largest groups of a kernel that needs many registers.
                and sums <= (16 if not lockstep else 32 if config["local_size"] <= 256 else 8)
                and 4 * floats + 16 * len(variables) <= device.local_memory
                and not 0 < device.max_groups < groups
                and self._most_steps(device, config) > 0
            )

        variables, weights = self._recurrence.variables, self._places.weights(self._recurrence.stages[0])
        width = math.gcd(knobs.preferred_width(device, weights, "column"), widths[-1])
        vectors = max(self._columns) // width
        # Few groups run, so each should keep its compute unit busy alone. Rows share the weights once all are in use.
        size = min(256, max(32, vectors * space["slices"][-1]), device.max_local_size) if lockstep else 1
        rows = max(1, min(4, extents["d"] * extents["b"] // device.cores))
        guess = {"vector_width": width, "columns": 4, "rows": rows, "slices": max(1, size // vectors)}
        return Space(space, {**guess, "local_size": size}, allows)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        places, steps, time = self._places, Steps(problem, device), self._recurrence.extents["t"]
        launches = ceil_div(time, self._most_steps(device, config))
        # The weights may be read at two widths, where their rows are not aligned alike.
        if launches == 1 and not 0 < device.max_buffers <= len(problem.inputs) + len(problem.outputs):
            self._add(steps, config, time, places.constants, places.first, places.last)
            return steps.plan()
        states = {name: places.saved[name] for name in self._recurrence.states}
        others = {name: places.saved[name] for name in (*places.constants, _STEP)}
        places.add_start(steps)
        self._add(steps, config, ceil_div(time, launches), others, states, states)
        steps.launches += steps.launches[-1:] * (launches - 1)
        places.add_end(steps)
        return steps.plan()

    def _grid(self, config: Config) -> Grid:
        return Grid({axis: self._places.units[axis] for axis in "db"}, {"b": config["rows"]})

    def _most_steps(self, device: DeviceInfo, config: Config) -> int:
        """The steps that one launch can take within the device's cap on loops. Ending a loop counts as a pass."""
        if not device.max_loop_steps:
            return self._recurrence.extents["t"]
        size, tile = config["local_size"], config["vector_width"] * config["columns"]
        over_units = ceil_div(config["rows"] * self._size, size) + 1
        over_depth = ceil_div(self._size, config["slices"] * _UNROLL) + 2
        rounds = sum(ceil_div(columns // tile * config["slices"], size) for columns in self._columns)
        each_step = rounds * over_depth + len(self._columns) * (over_units + 1) + 1
        return int((device.max_loop_steps - 2 * over_units - 1) // each_step)

    def _add(self, steps: Steps, config: Config, count: int, others: Views, first: Views, last: Views) -> None:
        """Adds a launch of `count` steps, which takes its states from `first` and leaves them in `last`."""
        recurrence, places, rows = self._recurrence, self._places, config["rows"]
        local = {name: _local(f"{name}_rows", row=rows, j=self._size) for name in recurrence.variables}
        sums = _local("sums", slice=config["slices"], row=rows, column=max(self._columns))
        parts = {name: view for stage in recurrence.stages for name, view in places.sums(stage, sums).items()}
        context = {
            **config,
            "recurrence": recurrence,
            "grid": self._grid(config),
            "lanes": places.lanes(steps.device),
            "count": count,
            "unroll": _UNROLL,
            "sums": sums,
            "stage_weights": [places.weights(stage) for stage in recurrence.stages],
            "places": {**places.projections, **others, **local, **parts},
            "loads": [Transfer(name, first.get(name), local[name]) for name in recurrence.variables],
            "stores": [Transfer(name, local[name], last[name]) for name in recurrence.states],
        }
        size, width = config["local_size"], max(config["vector_width"], context["lanes"].width)
        items = self._grid(config).items * size
        spec = KernelSpec(
            steps.problem.op.name, "recurrence/sequence.jinja", places.views(), items, size, width, context
        )
        steps.launches.append(render(replace(spec, cooperative=True), steps.device))


def _local(name: str, **axes: int) -> View:
    return replace(View.of(name, TensorSpec(axes.values(), F32), list(axes)), local=True)


class Stepwise(ProductSeries):
    """Each stage of each step is a product and an elementwise kernel. It needs no local memory, and fits any size."""

    def __init__(self, name: str, method: Method, recurrence: Recurrence) -> None:
        self._recurrence, self._places = recurrence, Places(recurrence)
        directions, batch, size = self._places.units.values()
        widest = max(len(stage.gates) for stage in recurrence.stages) * size
        self._sums = Buffer("sums", "scratch", TensorSpec((directions, batch, widest)))
        super().__init__(name, method, [self._product(stage) for stage in recurrence.stages])

    def _product(self, stage: Stage) -> Product:
        units, weights = self._places.units, self._places.weights(stage)
        columns, source = weights.axes["column"].extent, self._places.saved[stage.source].renamed(j="k")
        sums = _part(View.of("sums", self._sums.spec, ("d", "b", "column")), "column", 0, columns)
        axes = {"d": units["d"]}, {"b": units["b"]}, {"column": columns}, {"k": units["j"]}
        return Product(*axes, Operand(source), Operand(weights), {OUTPUT: sums}, Epilogue())

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        places, steps = self._places, SeriesSteps(problem, device)
        steps.buffers.append(self._sums)
        places.add_start(steps)
        before = len(steps.launches)
        for number, stage in enumerate(self._recurrence.stages):
            steps.begin(f"stage{number}")
            self.add(steps, number, config)
            views = {**places.projections, **places.saved, **places.sums(stage, self._products[number].outputs[OUTPUT])}
            places.add_for_each_unit(steps, "cell", "recurrence/step.jinja", {"places": views, "stage": number})
        steps.launches += steps.launches[before:] * (self._recurrence.extents["t"] - 1)
        steps.begin("last")
        places.add_end(steps)
        return steps.plan()
