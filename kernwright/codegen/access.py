"""Loads and stores. Layout, strides, vector width, edges, tails and narrow types are dealt with here, once.

A template names elements by their offsets from a cursor. Elements that are neighbours in memory and leave the tensor
together are grouped into the widest pieces that the dialect can prove it may access.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kernwright.codegen.dialect import WIDTHS, Dialect, Lane
from kernwright.codegen.expressions import Expressions
from kernwright.codegen.index import Index
from kernwright.codegen.view import View
from kernwright.core.device_info import Feature
from kernwright.core.dtypes import F16

Offset = Index | int
Point = Mapping[str, Offset]
Guards = tuple[str, ...]


class Host(Protocol):
    """What an accessor needs from the kernel that it is part of."""

    dialect: Dialect
    expressions: Expressions
    vector_width: int
    index_type: str

    def touch(self, view: View, address: Index, writes: bool) -> None: ...


@dataclass(frozen=True)
class Lanes:
    """The elements that one vector holds: `width` of them, `step` apart along an axis."""

    axis: str
    width: int
    step: int = 1

    def every(self, step: int) -> "Lanes":
        return Lanes(self.axis, self.width, step)

    def points(self, offsets: Point) -> list[Point]:
        first = offsets.get(self.axis, 0)
        return [{**offsets, self.axis: first + lane * self.step} for lane in range(self.width)]


SCALAR = Lanes("", 1)


class Location(NamedTuple):
    address: Index
    guards: Guards


class Piece(NamedTuple):
    """Places that one access covers."""

    places: tuple[Location, ...]

    @property
    def width(self) -> int:
        return len(self.places)

    def follows(self, other: "Piece") -> bool:
        return self.places[0] == (other.places[-1].address + 1, other.places[-1].guards)


class Accessor:
    """A view inside one kernel."""

    def __init__(self, host: Host, view: View) -> None:
        self.host = host
        self.view = view
        self.extents = view.extents

    def at(self, coordinates: Point | None = None, **more: Offset) -> "Cursor":
        return Cursor(self.host, self.view, {**(coordinates or {}), **more})


class Cursor:
    """A position in a view. It may lie outside: elements there read as the fill and are never written."""

    def __init__(self, host: Host, view: View, coordinates: Point) -> None:
        self.host, self.view, self.dialect = host, view, host.dialect
        self.coordinates = coordinates
        self.scalar = self.dialect.lane_type(view)
        self._origin = {axis: Index.of(coordinates.get(axis, 0)) - view.origin.get(axis, 0) for axis in view.axes}
        self._base = sum((self._origin[name] * axis.stride for name, axis in view.axes.items()), Index.of(view.start))
        self._name: str | None = None
        self._guards: dict[tuple[str, Offset], Guards | None] = {}

    def declare(self, name: str | None = None) -> str:
        """Names the cursor's address. Later accesses are written relative to the name."""
        if not self._base.terms:
            return ""
        self._name = name or f"{self.view.name}_at"
        return f"{self.dialect.const}{self.host.index_type} {self._name} = {self._base};"

    def load(self, lanes: Lanes = SCALAR, offsets: Point | None = None, **more: Offset) -> str:
        """An expression for one vector."""
        places = [self.place(point) for point in lanes.points({**(offsets or {}), **more})]
        if len(set(places)) == 1 < lanes.width:
            return self.dialect.construct(self.scalar, lanes.width, self._parts(places[:1]))
        parts = self._parts(places)
        return parts[0] if len(parts) == 1 else self.dialect.construct(self.scalar, lanes.width, parts)

    def read(self, name: str, box: Mapping[str, Any] | None = None, **more: Any) -> "Block":
        """Loads every combination of the offsets, each one value or several, into variables."""
        offsets = {axis: at if isinstance(at, Iterable) else [at] for axis, at in {**(box or {}), **more}.items()}
        points = (dict(zip(offsets, values, strict=True)) for values in itertools.product(*offsets.values()))
        return self.read_points(name, points)

    def read_points(self, name: str, points: Iterable[Point]) -> "Block":
        places = {place for point in points if (place := self.place(point))}
        pieces = self._joined(self._pieces(sorted(places, key=_memory_order)))
        lines, lanes = [], dict[Location, Lane]()
        for number, piece in enumerate(pieces):
            variable = name if len(pieces) == 1 else f"{name}_{number}"
            width, vectors = piece.width, {variable: self._fetch(piece.places[0], piece.width)}
            if width > self.host.vector_width:
                scalar, count = self.dialect.stored_type(self.view, width)
                lines.append(self._declaration(variable, scalar, count, vectors[variable]))
                width, vectors = self.host.vector_width, self._words_by_vector(variable, count, piece.width)
            for own, stored in vectors.items():
                lines.append(self._declaration(own, self.scalar, width, self.dialect.decode(self.view, stored, width)))
            held = (Lane(own, width, at) for own in vectors for at in range(width))
            lanes.update(zip(piece.places, held, strict=True))
        return Block(self, "\n".join(lines), lanes)

    def _declaration(self, name: str, scalar: str, width: int, value: str) -> str:
        return f"{self.dialect.const}{self.dialect.type(scalar, width)} {name} = {value};"

    def _words_by_vector(self, words: str, count: int, elements: int) -> dict[str, str]:
        """Names for the vectors that a stored piece holds, each with its share of the words."""
        each = count * self.host.vector_width // elements
        shares = (self.dialect.swizzle(words, count, range(first, first + each)) for first in range(0, count, each))
        return {f"{words}_part{number}": share for number, share in enumerate(shares)}

    def reaches(self, lanes: Lanes = SCALAR, offsets: Point | None = None, **more: Offset) -> bool:
        """False if the vector is known to lie wholly outside, so that work on it can be left out."""
        return any(self.place(point) for point in lanes.points({**(offsets or {}), **more}))

    def store(self, variable: str, lanes: Lanes = SCALAR, offsets: Point | None = None, **more: Offset) -> str:
        """Statements that store a vector variable."""
        points = lanes.points({**(offsets or {}), **more})
        return self.write(points, [Lane(variable, lanes.width, at) for at in range(lanes.width)])

    def write(self, points: Sequence[Point], values: Sequence[Lane]) -> str:
        """Statements that store each lane at its point."""
        lanes = {place: lane for point, lane in zip(points, values, strict=True) if (place := self.place(point))}
        statements = []
        pieces = self._pieces(sorted(lanes, key=_memory_order))
        for guards, group in itertools.groupby(pieces, key=lambda piece: piece.places[0].guards):
            body = "\n".join(self._put(piece, [lanes[place] for place in piece.places]) for piece in group)
            statements.append(guarded(guards, body))
        return "\n".join(statements)

    def fetch_stored(self, width: int, **offsets: Offset) -> str:
        """One piece as it is stored, for a copy that has no need to decode it."""
        place = self.place(offsets)
        return self._fetch(place, width) if place else self.dialect.stored_fill(self.view, width)

    def pointer(self) -> tuple[str, str]:
        """The address as a C pointer, and the test that it is inside. Outside, it points at the first element."""
        place = self.place({})
        if place is None:
            self.host.touch(self.view, Index(), False)
            return self.view.name, "false"
        address, test = self._address(place, writes=False), " && ".join(place.guards)
        return (
            (f"&{self.view.name}[{test} ? {address} : 0]", test) if test else (f"&{self.view.name}[{address}]", "true")
        )

    def put_stored(self, stored: str, width: int, **offsets: Offset) -> str:
        place = self.place(offsets)
        if place is None:
            return ""
        return guarded(place.guards, self.dialect.put(self.view, self._address(place, writes=True), width, stored))

    def place(self, point: Point) -> Location | None:
        """Where a point is, and the tests that it must pass; None if it is always outside."""
        address, guards = self._base, list[str]()
        for name, axis in self.view.axes.items():
            offset = point.get(name, 0)
            if (name, offset) not in self._guards:
                self._guards[name, offset] = (self._origin[name] + offset).within(axis.extent)
            tests = self._guards[name, offset]
            if tests is None:
                return None
            guards += tests
            if offset != 0:
                address += offset * axis.stride
        return Location(address, tuple(dict.fromkeys(guards)))

    def _pieces(self, places: Sequence[Location]) -> Iterator[Piece]:
        start = 0
        while start < len(places):
            piece = self._widest_piece(places, start)
            start += piece.width
            yield piece

    def _joined(self, pieces: Iterable[Piece]) -> list[Piece]:
        """A CPU converts each piece of halves by itself, so it reads a short row as one piece, with some to spare."""
        if self.view.dtype != F16 or not self.dialect.device.has(Feature.UNALIGNED_VECTORS):
            return list(pieces)
        runs: list[list[Piece]] = []
        for piece in pieces:
            if runs and piece.follows(runs[-1][-1]) and piece.width < runs[-1][-1].width < self.host.vector_width:
                runs[-1].append(piece)
            else:
                runs.append([piece])
        return [piece for run in runs for piece in (self._covering(run) if len(run) > 1 else run)]

    def _covering(self, run: Sequence[Piece]) -> Sequence[Piece]:
        """One piece that starts or ends with the run, if that is known to lie within the tensor's memory."""
        (first, guards), width = run[0].places[0], 2 * run[0].width
        memory = self.view.tensor.reach if self.view.tensor else range(0)
        if first.high + width > memory.stop:
            first -= width - sum(piece.width for piece in run)
            if not memory or first.low < memory.start:
                return run
        return [Piece(tuple(Location(first + at, guards) for at in range(width)))]

    def _widest_piece(self, places: Sequence[Location | None], start: int) -> Piece:
        first = places[start]
        assert first is not None
        run = [first]
        for place in places[start + 1 : start + self.dialect.widest_piece(self.view, self.host.vector_width)]:
            if place != (first.address + len(run), first.guards):
                break
            run.append(place)
        alignment = math.gcd(first.address.multiple * self.view.itemsize, self.view.alignment)
        usable = (size for size in WIDTHS if size <= len(run) and self.dialect.can_access(self.view, size, alignment))
        return Piece(tuple(run[: max(usable, default=1)]))

    def _parts(self, places: Sequence[Location | None]) -> list[str]:
        parts, start = [], 0
        while start < len(places):
            piece = self._widest_piece(places, start) if places[start] else None
            parts.append(self._value(piece) if piece else self.outside.text)
            start += piece.width if piece else 1
        return parts

    @property
    def outside(self) -> Lane:
        """The value of an element that is known to be outside."""
        if self.view.packs is not None:
            return Lane(self.dialect.stored_fill(self.view, 1))
        return Lane(self.dialect.literal(self.view.fill_value, self.scalar))

    def _value(self, piece: Piece) -> str:
        # Decoding stays outside the test, so that the load can be predicated and others can start before it ends.
        return self.dialect.decode(self.view, self._fetch(piece.places[0], piece.width), piece.width)

    def _fetch(self, place: Location, width: int) -> str:
        stored = self.dialect.fetch(self.view, self._address(place, writes=False), width)
        if not place.guards:
            return stored
        return f"({' && '.join(place.guards)} ? {stored} : {self.dialect.stored_fill(self.view, width)})"

    def _put(self, piece: Piece, lanes: Sequence[Lane]) -> str:
        dialect, width = self.dialect, min(piece.width, self.host.vector_width)
        vectors = (dialect.gather(self.scalar, lanes[first : first + width]) for first in range(0, piece.width, width))
        parts = [dialect.encode(self.view, vector, width) for vector in vectors]
        stored = parts[0] if len(parts) == 1 else dialect.construct(*dialect.stored_type(self.view, piece.width), parts)
        return self.dialect.put(self.view, self._address(piece.places[0], writes=True), piece.width, stored)

    def _address(self, place: Location, writes: bool) -> str:
        self.host.touch(self.view, place.address, writes)
        address = place.address
        written = address if self._name is None else Index.variable(self._name, 0, 1) + (address - self._base)
        return self.dialect.address(str(written), address.constant * self.view.itemsize)


class Block:
    """Elements held in variables. Printing it gives their declarations."""

    def __init__(self, cursor: Cursor, declarations: str, lanes: Mapping[Location, Lane]) -> None:
        self._cursor, self._declarations, self._lanes = cursor, declarations, lanes

    def __str__(self) -> str:
        return self._declarations

    def lanes(self, points: Sequence[Point]) -> list[Lane]:
        return [self._lanes[place] if place else self._cursor.outside for place in map(self._cursor.place, points)]

    def gather(self, points: Sequence[Point]) -> str:
        return self._cursor.dialect.gather(self._cursor.scalar, self.lanes(points))

    def vector(self, lanes: Lanes = SCALAR, offsets: Point | None = None, **more: Offset) -> str:
        return self.gather(lanes.points({**(offsets or {}), **more}))


def guarded(guards: Guards, body: str) -> str:
    return f"if ({' && '.join(guards)}) {{\n{body}\n}}" if guards else body


def _memory_order(place: Location) -> tuple[str, int]:
    return str(Index(place.address.terms)), place.address.constant
