"""How a work-item walks the axes that it reduces, alone or as one of a team."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from kernwright.codegen.access import Lanes, Point
from kernwright.codegen.index import Index
from kernwright.codegen.kernel import KernelWriter

# A loop is cut into nested ones of at most this many steps. Each has a sum of its own, so that the rounding error
# grows with the logarithm of the length.
_MOST_STEPS = 32

Span = tuple[str, int]


@dataclass(frozen=True)
class Sweep:
    """Walks `extents`, slowest first, `unroll` vectors at a time. The `slices` of a team interleave on the last axis.

    Whole blocks come first and the remainder has code of its own, so that loops need no bounds tests.
    """

    extents: Mapping[str, int]
    lanes: Lanes
    unroll: int
    slices: int = 1

    @property
    def axis(self) -> str:
        return list(self.extents)[-1]

    @property
    def vector_step(self) -> int:
        """The part of the last axis that one vector takes."""
        return self.lanes.width if self.lanes.axis == self.axis else 1

    def each(self, kernel: KernelWriter, *, caller: Callable[[Point], str]) -> str:
        """Runs a call block at the offsets of every vector."""

        def body(points: Sequence[Point], depth: int) -> str:
            return "".join(f"{{\n{caller(point)}}}\n" for point in points)

        return _Walk(self, kernel, body, lambda loop, depth: loop).over(list(self.extents.items()), {}, 0)

    def fold(
        self,
        kernel: KernelWriter,
        name: str,
        start: float,
        combine: Callable[[str, str], str],
        *,
        caller: Callable[[Point], str],
    ) -> str:
        """Declares the vector `name`, which combines the call block's expression at the offsets of every vector."""
        dialect, width = kernel.dialect, self.lanes.width

        def total(depth: int) -> str:
            return f"{name}{depth or ''}"

        def declared(depth: int) -> str:
            return f"{dialect.type('float', width)} {total(depth)} = {dialect.splat(start, 'float', width)};\n"

        def body(points: Sequence[Point], depth: int) -> str:
            terms = pairwise_total([caller(point).strip() for point in points], combine)
            return f"{total(depth)} = {combine(total(depth), terms)};\n"

        def around(loop: str, depth: int) -> str:
            return f"{{\n{declared(depth + 1)}{loop}{total(depth)} = {combine(total(depth), total(depth + 1))};\n}}\n"

        return declared(0) + _Walk(self, kernel, body, around).over(list(self.extents.items()), {}, 0)


def pairwise_total(terms: Sequence[str], combine: Callable[[str, str], str]) -> str:
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(pairwise_total(terms[:half], combine), pairwise_total(terms[half:], combine))


@dataclass(frozen=True)
class _Walk:
    sweep: Sweep
    kernel: KernelWriter
    #: The code for a few vectors, and what goes around a loop. Both get the number of loops outside them.
    body: Callable[[Sequence[Point], int], str]
    around: Callable[[str, int], str]

    def over(self, spans: Sequence[Span], point: Point, depth: int) -> str:
        (axis, count), *inner = spans
        step = 1 if inner else self.sweep.vector_step * self.sweep.slices
        block, start = step * (1 if inner else self.sweep.unroll), point.get(axis, 0)
        if count <= block:
            points = [{**point, axis: start + offset} for offset in range(0, count, step)]
            return self.over(inner, point, depth) if inner else self.body(points, depth)
        while count > block * _MOST_STEPS:
            block *= _MOST_STEPS

        def part(length: int, depth: int, offset: Index | int) -> str:
            return self.over([(axis, length), *inner], {**point, axis: start + offset}, depth)

        whole = count - count % block
        loop = self.kernel.loop(f"k{depth}", whole, block, caller=partial(part, block, depth + 1))
        return self.around(loop, depth) + (part(count - whole, depth, whole) if count > whole else "")
