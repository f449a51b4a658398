"""Reductions with few, long rows: every compute unit reduces a part of a row, and a further launch joins the parts."""

import math
from collections.abc import Iterator, Mapping, Sequence

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.computation import Computation
from kernwright.algorithms.passes import Hoister, innermost_reductions
from kernwright.algorithms.pointwise import pointwise_algorithms
from kernwright.algorithms.rows import Rows, Teams, one_launch
from kernwright.algorithms.tiling import Tiled
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import DType
from kernwright.core.expression import Expr, apply, load, loads_of, reduces, rewritten
from kernwright.core.plan import Buffer, Launch, Plan
from kernwright.core.problem import Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

_SPLIT = "split"
#: In bytes. A GPU's caches hold about this much for each compute unit.
_LONGEST_CACHED_ROW = 256 << 10


def computation_algorithms(computation: Computation, device: DeviceInfo) -> Sequence[Algorithm]:
    """Every algorithm for a computation, the most promising first."""
    if not computation.reduced:
        return pointwise_algorithms(computation)
    rows = Rows(computation)
    whole, split, width = one_launch(rows, device), SplitRows(rows), rows.widths(device)[1]
    # More launches pay once a few groups would have a long way to go while the other compute units idle.
    tiles = rows.tiles(width).items
    groups = tiles // 4 if knobs.lockstep(device) and not rows.by_rows else tiles
    length = rows.length // width if rows.by_rows else 4 * rows.length
    idles = groups < device.cores and length > 2**14
    # They also pay where each pass over a row would fetch it from memory again, or fetch much else with it.
    wasteful = (rows.reread and rows.nbytes > _LONGEST_CACHED_ROW) or (rows.shares_sectors and rows.length >= 2**12)
    return (split, *whole) if idles or (knobs.lockstep(device) and wasteful) else (*whole, split)


class SplitRows(Algorithm):
    """The longest reduced axis is cut into `splits` parts. Each round of reductions takes two launches."""

    name = "split"
    _SHORTEST_PART, _MOST_SPLITS = 16, 2048

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._axis = max(rows.swept, key=rows.swept.__getitem__)

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        rows = self._rows
        length, tiles = rows.swept[self._axis], rows.tiles(rows.widths(device)[1]).items
        most = min(length // self._SHORTEST_PART, self._MOST_SPLITS)
        divisors = [count for count in range(2, most + 1) if length % count == 0]
        if not divisors:
            return None
        # The largest divisor of each magnitude stands for the others.
        splits = list({count.bit_length(): count for count in divisors}.values())
        wanted = knobs.enough_items(device) // (tiles * (64 if knobs.lockstep(device) else 1))
        # Parts that are read twice should be short enough to stay in registers.
        resident = length // 128 if rows.is_woven else rows.length // 4096
        wanted = max(min(wanted, math.isqrt(length)), resident if rows.reread else 2, 2)
        return Space({"splits": splits}, {"splits": wanted}, unlikely=tiles >= knobs.enough_items(device))

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        rounds = _Rounds(self._rows, self._axis, config["splits"])
        launches = tuple(_usual_launch(problem, computation, device) for computation in rounds.computations())
        return Plan(buffers_of(problem, *rounds.scratch), launches)


class _Rounds:
    def __init__(self, rows: Rows, axis: str, splits: int) -> None:
        self._rows, self._name = rows, rows.computation.name
        parts = {_SPLIT: splits, axis: rows.swept[axis] // splits}
        self._views: Views = {key: view.split(axis, **parts) for key, view in rows.computation.views.items()}
        self._whole = rows.computation.guide.split(axis, **parts).extents
        # Where rows are woven together, as an NHWC image's groups of channels are, a part that had only its own row's
        # pieces would read memory with gaps. Each place in a piece then gets a part to itself.
        self._places = {rows.along: rows.swept[rows.along]} if rows.is_woven and rows.along != axis else {}
        self._within = [name for name in rows.swept if name not in self._places]
        self._parts = {name: extent for name, extent in self._whole.items() if name not in self._within}
        self._outer = list(self._whole)[: list(self._whole).index(axis)]
        self.scratch: list[Buffer] = []

    def computations(self) -> Iterator[Computation]:
        rows, results, across = self._rows, dict(self._rows.computation.results), [_SPLIT, *self._places]
        while reductions := innermost_reductions(list(results.values())):
            partial: dict[Expr, str] = {}
            joined = {node: self._joined(node, partial) for node in reductions}
            yield self._stage("parts", {name: node for node, name in partial.items()}, self._whole, self._within)
            finished = dict(zip(results, rewritten(list(results.values()), joined.get), strict=True))
            if set(rows.varying).isdisjoint([*loads_of(finished.values()), *results]):
                yield self._stage("join", finished, self._parts, across)
                return
            totals = {node: self._temporary("total", rows.kept, node.dtype) for node in reductions}
            yield self._stage(
                "join", {total.value: joined[node] for node, total in totals.items()}, self._parts, across
            )
            results = dict(zip(results, rewritten(list(results.values()), totals.get), strict=True))
        if for_rows := {key: result for key, result in results.items() if key not in rows.varying}:
            yield self._stage("rows", for_rows, rows.kept, [])
        if for_elements := {key: result for key, result in results.items() if key in rows.varying}:
            yield from self._last_stages(for_elements)

    def _last_stages(self, results: Mapping[str, Expr]) -> Iterator[Computation]:
        if self._places and reduces(self._rows.computation.results[key] for key in results):
            # With a copy of its row's values at each place, a vector can span several rows.
            hoister, extents = Hoister(self._rows.varying), {**self._rows.kept, **self._places}
            hoisted, values = list(map(hoister, results.values())), hoister.take()
            of_rows = [node for name, node in loads_of(hoisted).items() if name not in self._rows.varying]
            copies = {node: self._temporary("spread", extents, node.dtype) for node in of_rows}
            spread = {copy.value: values.get(node.value, node) for node, copy in copies.items()}
            yield self._stage("spread", spread, extents, [])
            results = dict(zip(results, rewritten(hoisted, copies.get), strict=True))
        # What the parts read last is still in the cache, so this launch starts there.
        self._views = {key: view.flipped(self._outer) for key, view in self._views.items()}
        yield self._stage("elements", results, self._whole, [])

    def _joined(self, reduction: Expr, partial: dict[Expr, str]) -> Expr:
        """A reduction of the whole row in terms of reductions of its parts, which are added to `partial`."""

        def of_parts(function: str) -> Expr:
            node = apply(function, *reduction.operands)
            if node not in partial:
                partial[node] = self._temporary("partial", self._parts, node.dtype).value
            return load(partial[node], node.dtype)

        if reduction.function not in ("residue", "variance"):
            return apply(reduction.function, of_parts(reduction.function))
        deviation = of_parts("mean") - apply("mean", of_parts("mean")) + of_parts("residue")
        residue = apply("mean", deviation)
        if reduction.function == "residue":
            return residue
        return apply("mean", of_parts("variance") + (deviation - residue) * (deviation - residue))

    def _temporary(self, role: str, extents: Mapping[str, int], dtype: DType) -> Expr:
        buffer = Buffer(f"{role}{len(self.scratch)}", "scratch", TensorSpec(extents.values(), dtype))
        self.scratch.append(buffer)
        self._views[buffer.name] = View.of(buffer.name, buffer.spec, list(extents))
        return load(buffer.name, dtype)

    def _stage(
        self,
        stage: str,
        results: Mapping[str, Expr],
        extents: Mapping[str, int],
        reduced: Sequence[str],
    ) -> Computation:
        assert reduces(results.values()) == bool(reduced)
        return Computation.of(f"{self._name}_{stage}{len(self.scratch)}", self._views, results, extents, list(reduced))


def _usual_launch(problem: Problem, computation: Computation, device: DeviceInfo) -> Launch:
    algorithms = one_launch(Rows(computation), device) if computation.reduced else pointwise_algorithms(computation)
    for algorithm in algorithms:
        space = algorithm.space(problem, device) if isinstance(algorithm, Tiled | Teams) else None
        if space and (config := space.nearest()):
            if isinstance(algorithm, Tiled):
                return algorithm.tiling(problem, config).launch(computation.name, device, config["local_size"])
            return algorithm.plan(problem, device, config).launches[0]
    raise AssertionError("a work-item can always work alone")
