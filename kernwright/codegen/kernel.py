"""One kernel being written: the object that templates call `kernel`."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernwright.codegen.access import Accessor, Lanes
from kernwright.codegen.bundle import BUNDLE, BundledLaunch, Member, members_of
from kernwright.codegen.dialect import WORD
from kernwright.codegen.dialects import DIALECTS
from kernwright.codegen.environment import environment, indented, macros
from kernwright.codegen.expressions import Expressions
from kernwright.codegen.grid import Coordinates, Grid
from kernwright.codegen.index import Index
from kernwright.codegen.long_sums import LongSums, needs_runs
from kernwright.codegen.names import Names
from kernwright.codegen.output import Output
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, U32
from kernwright.core.epilogue import Epilogue
from kernwright.core.errors import UnsupportedError
from kernwright.core.plan import Argument, Launch
from kernwright.core.problem import OUTPUT
from kernwright.core.tensor import TensorSpec

# Leaves room for the work-items that round a grid up.
_LARGEST_INT_INDEX = 2**31 - 2**20


@dataclass(frozen=True)
class KernelSpec:
    """A template with everything that it is specialised to.

    The template sees each view as an accessor under its key, the context, `kernel`, `dialect` and
    `expressions`. The view under the key "y" gets the epilogue.
    """

    name: str
    template: str
    views: Mapping[str, View]
    #: The work-items to launch.
    items: int
    local_size: int
    #: The most elements that one access may move.
    vector_width: int
    context: Mapping[str, Any] = field(default_factory=dict)
    epilogue: Epilogue = field(default_factory=Epilogue)
    #: Buffers that may be the output's own memory, and so cannot be declared restrict.
    aliased: tuple[str, ...] = ()
    #: The code depends on the local size, as it does when a group shares local memory.
    cooperative: bool = False
    once: bool = False
    #: Work-items exchange values within sub-groups. The local size must be a multiple of their size.
    subgroups: bool = False


def render(spec: KernelSpec, device: DeviceInfo) -> Launch:
    """Renders with 32-bit indices, and again with 64-bit ones if some address turns out not to fit."""
    kernel = KernelWriter(spec, device, "int")
    launch = kernel.launch()
    if kernel.largest_index > _LARGEST_INT_INDEX:
        kernel = KernelWriter(spec, device, "long")
        launch = kernel.launch()
    if 0 < device.max_buffers < kernel.dialect.binding_count(kernel.buffers):
        return _with_bundle(kernel)
    return launch


def _with_bundle(plain: "KernelWriter") -> Launch:
    """Renders again, with as many of the smallest inputs in a bundle as it takes."""
    spec, device, dialect = plain.spec, plain.device, plain.dialect
    inputs = [view for view in plain.buffers if view.name not in plain.written and dialect.can_bundle(view)]
    inputs.sort(key=lambda view: view.span * view.itemsize)
    needed = dialect.binding_count(plain.buffers)
    for count in range(1, len(inputs) + 1):
        if needed - dialect.binding_count(inputs[:count]) < device.max_buffers:
            return KernelWriter(spec, device, "int", members_of(inputs[:count])).launch()
    raise UnsupportedError(f"{spec.name} needs {needed} storage buffers, and {device.name} allows {device.max_buffers}")


def file_suffix(device: DeviceInfo) -> str:
    return DIALECTS[device.api].suffix


class KernelWriter:
    def __init__(
        self, spec: KernelSpec, device: DeviceInfo, index_type: str, bundled: Mapping[str, Member] | None = None
    ) -> None:
        self.spec, self.device = spec, device
        self.dialect = DIALECTS[device.api](device)
        self.dialect.bundled = bundled or {}
        if spec.subgroups:
            self.dialect.use_subgroups()
        self.expressions = Expressions(self.dialect)
        self.vector_width = spec.vector_width
        self.index_type = self.dialect.type(index_type)
        self.largest_index = spec.items
        self.written: set[str] = set()
        self._touched: dict[str, View] = {}
        self._repeats = 1
        self._loop_steps = 0

    def launch(self) -> Launch:
        spec = self.spec
        accessors = {key: self.accessor(view) for key, view in spec.views.items()}
        if OUTPUT in spec.views:
            accessors[OUTPUT] = Output(self, spec.views[OUTPUT], spec.epilogue, spec.views)
        template = environment().get_template(spec.template)
        tools = {"kernel": self, "dialect": self.dialect, "expressions": self.expressions, "accessors": accessors}
        body = self._with_zero_points(template.render({**spec.context, **accessors, **tools}))
        source = indented(str(macros(self.dialect.template).source(self, body)))  # type: ignore[attr-defined]
        self._check_limits()
        arguments = tuple(Argument(kind, view.name) for view in self.buffers for kind in ("buffer", "offset"))
        arguments += tuple(Argument("texels", name) for name in self.dialect.textures)
        grid, local = self.dialect.launch_size(spec.items, spec.local_size)
        parts = spec.name, source, arguments, grid, local, spec.once, self.dialect.offset_bytes, False, self._loop_steps
        members = tuple(self.dialect.bundled.values())
        return BundledLaunch(*parts, members=members) if members else Launch(*parts)

    def _with_zero_points(self, body: str) -> str:
        """Reads those that the body's loads turned out to need, once."""
        for name, view in self.dialect.zero_points.items():
            body = f"{self.dialect.const}int {name} = {self.accessor(view).at().load()};\n{body}"
        return body

    @property
    def buffers(self) -> list[View]:
        """The global buffers that the body used, those that it writes last."""
        used = [view for view in self._touched.values() if not view.local and view.name not in self.dialect.bundled]
        order = [view.name.removesuffix("_local") for view in self.spec.views.values()] + list(self._touched)
        words = [View.of(BUNDLE, TensorSpec(own.end // WORD, U32), "i") for own in self.dialect.bundled.values()]
        return [*words[-1:], *sorted(used, key=lambda view: (view.name in self.written, order.index(view.name)))]

    @property
    def local_arrays(self) -> list[View]:
        return [view for view in self._touched.values() if view.local]

    def accessor(self, view: View) -> Accessor:
        return Accessor(self, view)

    def touch(self, view: View, address: Index, writes: bool) -> None:
        self._touched.setdefault(view.name, view)
        if writes:
            self.written.add(view.name)
        # Terms are summed in turn, so no partial sum may overflow either.
        reach = abs(address.constant) + sum(abs(by) * max(var.high, -var.low) for var, by in address.terms)
        self.largest_index = max(self.largest_index, reach)

    def let(self, name: str, value: Index | int, caller: Callable[[Index], str]) -> str:
        """Names an index for the length of a call block."""
        value = Index.of(value)
        if not value.terms:
            return caller(value)
        named = Index.variable(name, value.low, value.high, value.multiple)
        return f"{self.dialect.const}{self.index_type} {name} = {value};\n{caller(named)}"

    def loop(self, name: str, count: int, step: int = 1, *, caller: Callable[[Index], str]) -> str:
        """Repeats a call block for `range(0, count, step)`."""
        trips = len(range(0, count, step))
        if trips <= 1:
            return f"{{\n{caller(Index())}}}\n" if trips else ""
        self.largest_index = max(self.largest_index, count + step)
        self._repeats *= trips
        self._loop_steps += self._repeats + self._repeats // trips  # The pass that ends a loop counts too.
        body = caller(Index.variable(name, 0, (trips - 1) * step, step))
        self._repeats //= trips
        advance = f"{name} += {step}" if step > 1 else f"{name}++"
        return f"for ({self.index_type} {name} = 0; {name} < {count}; {advance}) {{\n{body}}}\n"

    @property
    def has_spare_groups(self) -> bool:
        """Whether the launch has more work-groups than the work needs."""
        grid, _ = self.dialect.launch_size(self.spec.items, self.spec.local_size)
        return math.prod(grid) > self.spec.items

    def names(self) -> Names:
        return Names(f"{self.dialect.const}{self.index_type}")

    def long_sums(
        self, pattern: str, *parts: Iterable[Any], width: int, terms: int, of: Accessor, depth: int = 0, length: int = 0
    ) -> LongSums:
        """Sums of `terms` values each from the tensor `of`, named by the pattern with each combination of its parts.

        `depth` is the length of the whole sum, where lanes, work-items or launches share it.
        """
        names = [pattern.format(*own) for own in itertools.product(*parts)]
        in_runs = of.view.dtype == F32 and needs_runs(self.device, terms, max(depth, terms))
        return LongSums(self, names, width, length, in_runs)

    def lanes(self, axis: str, width: int) -> Lanes:
        return Lanes(axis, width)

    def variable(self, name: str, count: int) -> Index:
        """An index from 0 to count - 1 that the template declares itself."""
        return Index.variable(name, 0, count - 1)

    def tiles(self, grid: Grid, number: str, prefix: str = "", *, caller: Callable[[Coordinates], str]) -> str:
        """Runs a call block on the tile of a grid that the unsigned variable `number` selects."""
        declarations = grid.locate(self.dialect, self.index_type, number, prefix)
        cases = grid.cases(grid.coordinates(prefix))
        if len(cases) == 1:
            return f"{declarations}\n\n{caller(cases[0][1])}"
        branches = (f"{f'if ({test}) ' if test else ''}{{\n{caller(at)}}}" for test, at in cases)
        return f"{declarations}\n\n{' else '.join(branches)}\n"

    def _check_limits(self) -> None:
        device = self.device
        if 0 < device.max_loop_steps < self._loop_steps:
            raise UnsupportedError(
                f"{self.spec.name} would loop {self._loop_steps} times in one work-item, "
                f"and {device.name} silently ends loops after {device.max_loop_steps} steps"
            )
