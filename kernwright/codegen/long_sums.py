"""Summing in runs, which bounds the rounding error of a long sum.

Equal terms all round the same way, so the error of n of them, added one after another, can reach 0.375 n * 2**-24.
That passes the tolerance of f32 at about 1,300 terms.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.index import Index
from kernwright.core.device_info import DeviceInfo

if TYPE_CHECKING:
    from kernwright.codegen.kernel import KernelWriter

#: The most additions in one run.
RUN = 1024
#: A GPU would hold the totals in registers, and so fit fewer work-items. It does without them up to this depth, which
#: covers common networks: a 3x3 filter over 512 channels has 4,608 terms.
_COMMON_DEPTH = 5120


def needs_runs(device: DeviceInfo, terms: int, depth: int) -> bool:
    """Whether a variable that takes `terms` of a sum's `depth` values must take them in runs."""
    return terms > RUN and (device.kind == "cpu" or depth > _COMMON_DEPTH)


class LongSums:
    """Float variables, or arrays of `length`, that a loop adds to.

    After each run they move to totals and start again from zero. Without `in_runs`, no code is written for that.
    """

    def __init__(self, kernel: "KernelWriter", names: Sequence[str], width: int, length: int, in_runs: bool) -> None:
        self._kernel, self._names, self._width, self._length = kernel, names, width, length
        self.in_runs = in_runs
        self._zero = kernel.dialect.splat(0, "float", width)

    def declare(self) -> str:
        if not self.in_runs:
            return ""
        note = f"// A long sum is taken in runs of up to {RUN} terms, to keep its rounding error small.\n"
        kind = self._kernel.dialect.type("float", self._width)
        if not self._length:
            return note + self._for_each(f"{kind} {{total}} = {self._zero};")
        arrays = "".join(f"{kind} {name}_total[{self._length}];\n" for name in self._names)
        return note + arrays + self._for_each(f"{{total}} = {self._zero};")

    def loop(self, name: str, count: int, step: int = 1, *, terms: int = 1, caller: Callable[[Index], str]) -> str:
        """As `kernel.loop`, where each turn adds `terms` values. Of nested loops, one takes the runs."""
        loop, turns = self._kernel.loop, ceil_div(count, step)
        if not self.in_runs or not terms <= RUN < terms * turns:
            return loop(name, count, step, caller=caller)
        span = step * ceil_div(turns, ceil_div(turns, RUN // terms))
        whole = turns * step // span * span

        def run(first: Index | int, size: int) -> str:
            body = loop(name, size, step, caller=lambda turn: caller(turn + first))
            return body + self._for_each(f"{{total}} += {{sum}};\n{{sum}} = {self._zero};")

        runs = loop(f"{name}_run", whole, span, caller=lambda first: run(first, span))
        return runs + (run(whole, count - whole) if whole < count else "")

    def end_of_run(self, first: Index, terms: int) -> str:
        """For a loop that cannot be nested: a test for its last turn in a run, if `first` counts terms from zero."""
        span = RUN // terms * terms
        return f"{first % span} == {span - terms}"

    def finish(self) -> str:
        """Leaves the whole of each sum in its variable."""
        return self._for_each("{sum} += {total};") if self.in_runs else ""

    def _for_each(self, statement: str) -> str:
        def statements(suffix: str) -> str:
            return "".join(
                statement.format(sum=own + suffix, total=f"{own}_total{suffix}") + "\n" for own in self._names
            )

        if self._length:
            return self._kernel.loop("place", self._length, caller=lambda place: statements(f"[{place}]"))
        return statements("")
