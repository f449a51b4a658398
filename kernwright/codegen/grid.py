"""How work is cut into tiles, and how a work-item finds its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kernwright.codegen.dialect import Dialect, ceil_div
from kernwright.codegen.index import Index

Coordinates = dict[str, Index]


@dataclass(frozen=True)
class Grid:
    """Axes from slowest to fastest, and the part of each that one work-item takes.

    A last tile that is cut short on one of the `exact` axes gets code of its own, in which its position is a constant.
    Whole tiles then keep their vectors, and need no test on that axis.
    """

    extents: Mapping[str, int]
    tile: Mapping[str, int] = field(default_factory=dict)
    exact: tuple[str, ...] = ()

    def step(self, axis: str) -> int:
        return self.tile.get(axis, 1)

    def count(self, axis: str) -> int:
        return ceil_div(self.extents[axis], self.step(axis))

    @property
    def items(self) -> int:
        return math.prod(map(self.count, self.extents))

    def with_extents(self, extents: Mapping[str, int]) -> "Grid":
        return replace(self, extents={**self.extents, **extents})

    def coordinates(self, prefix: str = "") -> Coordinates:
        """Where a tile starts."""
        steps = {axis: self.step(axis) for axis in self.extents}
        return {axis: Index.variable(prefix + axis, 0, (self.count(axis) - 1) * by, by) for axis, by in steps.items()}

    def locate(self, dialect: Dialect, index_type: str, number: str, prefix: str = "") -> str:
        """Declarations that split the unsigned variable `number` into the coordinates."""
        lines = []
        inner = 1
        for axis in reversed(list(self.extents)):
            count, step = self.count(axis), self.step(axis)
            if count > 1:
                divided = f"{number} / {inner}u" if inner > 1 else number
                position = divided if inner * count == self.items else f"{divided} % {count}u"
                start = dialect.convert(position, index_type) + (f" * {step}" if step > 1 else "")
                lines.append(f"{dialect.const}{index_type} {prefix}{axis} = {start};")
            inner *= count
        return "\n".join(lines)

    def cases(self, coordinates: Coordinates) -> list[tuple[str, Coordinates]]:
        """The kinds of tile, whole ones first, each with the test that tells it from those after it."""
        cases: list[tuple[list[str], Coordinates]] = [([], coordinates)]
        for axis in self.exact:
            name, step, last = str(coordinates[axis]), self.step(axis), coordinates[axis].high
            if self.count(axis) > 1 and self.extents[axis] % step:
                kinds = [([f"{name} < {last}"], Index.variable(name, 0, last - step, step)), ([], Index.of(last))]
                cases = [(tests + test, {**at, axis: start}) for tests, at in cases for test, start in kinds]
        return [(" && ".join(tests), at) for tests, at in cases]
