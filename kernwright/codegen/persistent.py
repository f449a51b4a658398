"""Joins consecutive launches into persistent kernels, whose work-groups go from one to the next by themselves.

PoCL's threads sleep between launches, and waking them takes about as long as a small layer does.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from kernwright.codegen.environment import environment
from kernwright.codegen.item_function import LINE_PAIR, ItemFunction
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import U8, U32
from kernwright.core.plan import Argument, Buffer, Launch, Plan, Role
from kernwright.core.tensor import TensorSpec

NAME = "persistent"
_COUNTS, _MEMORY = "phase_counts", "worker_memory"
#: No two workers' counts share a cache line.
_COLUMNS = LINE_PAIR // U32.itemsize
#: With those two and their offsets, they fit the 1,024 bytes of arguments that every OpenCL device takes.
_MOST_ARGUMENTS = 124
#: A launch of more operations takes milliseconds, and gains nothing.
_MOST_WORK = 1 << 30
#: A worker takes its share of a phase in at most so many pieces.
_PIECES = 32
#: It waits for the others for so many pauses of some 20 ns, and as long again as a slow kernel needs for one piece.
_PATIENCE, _WORK_PER_PAUSE = 4096, 64


class _Phase(NamedTuple):
    launch: Launch
    #: What to pass for each of the launch's arguments. An offset that is always 0 is that number.
    values: list[Argument | int]

    @property
    def can_join(self) -> bool:
        is_short = 0 < self.launch.work <= _MOST_WORK and not self.launch.flush
        return is_short and ItemFunction.fits(self.launch)

    @property
    def arguments(self) -> list[Argument]:
        return [own for own in self.values if isinstance(own, Argument)]

    def patience(self, workers: int) -> int:
        pieces = min(max(self.launch.grid[0], 1), _PIECES * workers)
        return _PATIENCE + int(self.launch.work) // pieces // _WORK_PER_PAUSE


def with_persistent_kernels(plan: Plan, device: DeviceInfo, whole: Collection[Role] = ()) -> Plan:
    """Buffers of the roles in `whole` will be whole allocations, so that the offsets in them are known."""
    named = {buffer.name: buffer for buffer in plan.buffers}
    values = ([_value(argument, named, whole) for argument in launch.arguments] for launch in plan.launches)
    launches, workers, worker_bytes = list[Launch](), device.compute_units, 0
    for joins, stretch in groupby(map(_Phase, plan.launches, values), key=lambda own: own.can_join):
        for run in _runs(list(stretch)) if joins else ([own] for own in stretch):
            launch, needed = _joined(run, workers) if len(run) > 1 else (run[0].launch, 0)
            launches.append(launch)
            worker_bytes = max(worker_bytes, needed)
    if len(launches) == len(plan.launches):
        return plan
    zeros = (0,) * (workers + 1) * _COLUMNS
    buffers = [Buffer(_COUNTS, "table", TensorSpec(len(zeros), U32), zeros)]
    buffers += [Buffer(_MEMORY, "scratch", TensorSpec(workers * worker_bytes, U8))] * (worker_bytes > 0)
    return Plan((*plan.buffers, *buffers), tuple(launches))


def _value(argument: Argument, named: Mapping[str, Buffer], whole: Collection[Role]) -> Argument | int:
    """Arguments cost the driver time, so views share their base's. Other offsets than 0 would make like runs differ."""
    buffer = named[argument.buffer]
    base = named[buffer.base or buffer.name]
    if base.role not in whole:
        return argument
    if argument.kind == "buffer":
        return Argument("buffer", base.name)
    return argument if buffer.start else 0


def _runs(phases: Sequence[_Phase]) -> Iterator[Sequence[_Phase]]:
    """Each ends before the longest kernel near its limit. A network of like blocks then has like runs, built once."""
    while (most := _most_that_fit(phases)) < len(phases):
        end = max(range(most * 2 // 3 + 1, most + 1), key=lambda at: (len(phases[at].launch.code), at), default=1)
        yield phases[:end]
        phases = phases[end:]
    if phases:
        yield phases


def _most_that_fit(phases: Sequence[_Phase]) -> int:
    arguments = set[Argument]()
    for count, phase in enumerate(phases):
        arguments.update(phase.arguments)
        if len(arguments) > _MOST_ARGUMENTS or count == _COLUMNS - 1:
            return count
    return len(phases)


def _joined(run: Sequence[_Phase], workers: int) -> tuple[Launch, int]:
    """The launch, and the bytes that each of its workers needs for itself."""
    distinct = {phase.launch.code: phase.launch for phase in run}
    functions = {code: ItemFunction.of(launch, number) for number, (code, launch) in enumerate(distinct.items())}
    worker_bytes = max((array.end for own in functions.values() for array in own.local_arrays), default=0)
    arguments = list(dict.fromkeys(argument for phase in run for argument in phase.arguments))
    parameters = {argument: f"{argument.kind}{number}" for number, argument in enumerate(arguments)}
    for name in (_COUNTS, *[_MEMORY] * (worker_bytes > 0)):
        arguments += [Argument("buffer", name), Argument("offset", name)]
    offset_bytes = run[0].launch.offset_bytes
    context = {
        "name": NAME,
        "phases": run,
        "functions": functions,
        "parameters": parameters,
        "offset_type": "ulong" if offset_bytes == 8 else "uint",
        "workers": workers,
        "worker_bytes": worker_bytes,
        "columns": _COLUMNS,
        "pieces": _PIECES,
    }
    source = environment().get_template("dialects/persistent.jinja").render(context)
    return Launch(NAME, source, tuple(arguments), (workers,), (1,), offset_bytes=offset_bytes), worker_bytes
