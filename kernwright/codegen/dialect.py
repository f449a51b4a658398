"""What differs between kernel languages: types, literals, ids, and how bytes get in and out of a buffer."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernwright.codegen.environment import macros
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F16, FLOATS, U32

WIDTHS = (1, 2, 4, 8, 16)
WORD = 4
#: The scalar type of a 64-bit integer that is held as two words. It has no vectors.
PAIR = "pair"
HALF = "half"
#: The elements in one texel. Every API must support formats with four channels, and need support no others.
TEXEL = 4


class Lane(NamedTuple):
    """One element of a vector variable, or, at width 1, any scalar expression."""

    text: str
    width: int = 1
    position: int = 0


class Dialect(ABC):
    """Writes one kernel, and collects the helper functions that it turns out to need.

    Scalar types go by their OpenCL names. Memory is read in two steps: `fetch` gives a piece as it is stored, and
    `decode` makes lanes of it. `encode` and `put` go the other way.
    """

    #: The template that holds the heading, the signature and this language's helper functions.
    template: str
    suffix: str
    #: Goes before a helper function, and before a variable that is set once.
    inline: str
    const: str
    barrier: str
    local_id: str
    group_id: str
    #: The built-ins from which a kernel learns its place along the first axis of a launch.
    built_in_item: str
    built_in_group: str
    infinity: str
    nan: str
    #: Built-in functions that are precise and defined everywhere, and so need not be spelled out.
    precise_functions: tuple[str, ...] = ()

    def __init__(self, device: DeviceInfo) -> None:
        self.device = device
        self.helpers: dict[str, str] = {}
        #: The extensions of the language that the kernel turns out to need.
        self.extensions: set[str] = set()
        #: The views that it reads through the texture cache, by name.
        self.textures: dict[str, View] = {}
        #: The tensors that it reads from a bundle, by name.
        self.bundled: Mapping[str, Any] = {}
        #: The zero points that it reads from tensors, by the names of their variables.
        self.zero_points: dict[str, View] = {}

    @property
    def offset_bytes(self) -> int:
        """The size of the argument that says where a tensor starts in its buffer."""
        return 8 if self.device.has(Feature.SIZED_INTEGERS) else 4

    def precise(self) -> str:
        """Goes before a variable that must be computed as written, if the language lets compilers reorder."""
        return ""

    def helper(self, name: str, macro: str, *, template: str = "macros/helpers.jinja", **arguments: Any) -> str:
        """Defines `name` ahead of the kernel, once, from a macro, and returns the name."""
        if name not in self.helpers:
            self.helpers[name] = str(getattr(macros(template), macro)(self, name, **arguments))
        return name

    def inline_ptx(self, name: str, width: int = 1, gives: str = "float", takes: str = "float", arity: int = 1) -> str:
        """As `helper`, on a device with the feature `ptx_mma`. A function of scalars has vector forms too."""
        scalar = self.helper(name, name, template="macros/inline_ptx.jinja")
        form: dict[str, Any] = {"function": scalar, "width": width, "gives": gives, "takes": takes, "arity": arity}
        return scalar if width == 1 else self.helper(f"{name}_x{width}", "by_lanes", **form)

    @abstractmethod
    def type(self, scalar: str, width: int = 1) -> str: ...

    @abstractmethod
    def construct(self, scalar: str, width: int, parts: Sequence[str]) -> str:
        """A vector made of parts. One scalar fills every lane."""

    @abstractmethod
    def convert(self, value: str, scalar: str, width: int = 1) -> str: ...

    @abstractmethod
    def reinterpret(self, value: str, scalar: str, width: int = 1) -> str:
        """The "uint" bits of floats, or the "float" values of such bits."""

    @abstractmethod
    def swizzle(self, variable: str, width: int, positions: Sequence[int]) -> str: ...

    @abstractmethod
    def if_less(self, left: str, right: str, then: str, otherwise: str, width: int) -> str:
        """Chooses lane by lane. All four are float vectors of this width."""

    @abstractmethod
    def test(self, function: str, operands: Sequence[str], width: int) -> str:
        """The result of "less", "equal" or "isnan" as an int vector of ones and zeros."""

    @abstractmethod
    def choose(self, condition: str, then: str, otherwise: str, width: int) -> str:
        """Chooses lane by lane, by an int vector of ones and zeros."""

    @abstractmethod
    def function(self, name: str) -> str:
        """The name of a built-in function that OpenCL calls `name`."""

    @abstractmethod
    def use_subgroups(self) -> None:
        """Makes `local_id` count through one sub-group after another, which no API promises of its own numbering."""

    @abstractmethod
    def shuffle_xor(self, variable: str, width: int, mask: int) -> str:
        """A float variable of another work-item of the sub-group: the one whose number differs in these bits."""

    def lane_type(self, view: View) -> str:
        """The scalar type of the values that are loaded from the view, or stored to it."""
        if view.half:
            return HALF
        if view.bits or view.exact:
            return PAIR if view.itemsize == 8 else "uint"
        return "float" if view.dtype in FLOATS or view.as_float else "uint" if view.dtype == U32 else "int"

    @abstractmethod
    def can_access(self, view: View, width: int, alignment: int) -> bool:
        """Whether one access can move `width` elements at an address with this alignment in bytes."""

    @abstractmethod
    def stored_type(self, view: View, width: int) -> tuple[str, int]:
        """The scalar type and the width of a piece as it is stored."""

    @abstractmethod
    def fetch(self, view: View, address: str, width: int) -> str: ...

    @abstractmethod
    def put(self, view: View, address: str, width: int, stored: str) -> str: ...

    @abstractmethod
    def launch_size(self, items: int, local_size: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """The grid and the local size that cover `items` work-items."""

    def widest_piece(self, view: View, vector_width: int) -> int:
        """The most elements that one access may move in a kernel of this vector width."""
        return vector_width

    def address(self, text: str, constant_bytes: int) -> str:
        """An address as it is written, given how much of it is a constant."""
        return text

    def binding_count(self, buffers: Sequence[View]) -> int:
        """How many of the device's buffer slots the kernel takes."""
        return len(buffers)

    def can_bundle(self, view: View) -> bool:
        """Whether the kernel, as written so far, could also read the view from a bundle."""
        return False

    def is_texel(self, view: View, width: int) -> bool:
        """Whether a piece is read through the texture cache, which also converts it to the lanes' type."""
        return view.texture and width == TEXEL

    def literal(self, value: float, scalar: str = "float") -> str:
        if scalar == HALF:
            return self.convert(self.literal(value), HALF)
        if scalar == "float" and np.isinf(value):
            return "-" * (value < 0) + self.infinity
        if scalar == "float" and np.isnan(value):
            return self.nan
        if scalar == "int" and value == -(2**31):
            return "(-2147483647 - 1)"
        if scalar == PAIR:
            return self.construct("uint", 2, [f"{int(value) >> shift & 0xFFFFFFFF}u" for shift in (0, 32)])
        if scalar == "float":
            return f"{np.float32(value)!s}f"
        return f"{int(value)}{'u' if scalar in ('uint', 'ulong') else ''}"

    def splat(self, value: float, scalar: str, width: int) -> str:
        return self.construct(scalar, width, [self.literal(value, scalar)])

    def larger(self, left: str, right: str, width: int) -> str:
        """The larger of two floats in each lane, and NaN where either is."""
        name = self.helper(f"larger_{self.type('float', width)}", "larger", template=self.template, width=width)
        return f"{name}({left}, {right})"

    def nearest_int(self, value: str, width: int) -> str:
        """Of floats below 2**22 in size. Ties go to even."""
        return self.convert(f"{self.function('rint')}({value})", "int", width)

    def rescale(self, width: int) -> str:
        """The name of a function for TensorFlow Lite's product with a Q31 fraction and a power of two."""
        return self.helper(f"rescale_{self.type('int', width)}", "requantize", steps=None, width=width)

    def lane(self, variable: str, width: int, position: int) -> str:
        return variable if width == 1 else self.swizzle(variable, width, [position])

    def gather(self, scalar: str, lanes: Sequence[Lane]) -> str:
        """The shortest expression for a vector of these lanes."""
        if len(set(lanes)) == 1:
            return self.construct(scalar, len(lanes), [self.lane(*lanes[0])])
        parts = []
        for (text, width), group in itertools.groupby(lanes, key=lambda lane: lane[:2]):
            positions = [lane.position for lane in group]
            while positions:
                count = 1 if width == 1 else max(size for size in WIDTHS if size <= len(positions))
                taken, positions = positions[:count], positions[count:]
                parts.append(text if taken == list(range(width)) else self.swizzle(text, width, taken))
        return parts[0] if len(parts) == 1 else self.construct(scalar, len(lanes), parts)

    def stored_fill(self, view: View, width: int) -> str:
        """A stored piece whose every element is the view's fill."""
        scalar, count = self.stored_type(view, width)
        if scalar in ("float", HALF):
            return self.splat(view.fill_value, scalar, count)
        per_lane = width // count
        if view.zero is not None:
            copies = int("01" * per_lane * view.itemsize, 16)
            byte = self.convert(f"{self._zero_point(view.zero)} & 255", scalar)
            return self.construct(scalar, count, [f"{byte} * {copies:#x}u" if copies > 1 else byte])
        bits = sum(view.fill << (8 * view.itemsize * position) for position in range(per_lane))
        return self.splat(bits - 256 if scalar == "char" and bits > 127 else bits, scalar, count)

    def _zero_point(self, zero: View) -> str:
        self.zero_points[name := f"{zero.name}_point"] = zero
        return name

    def decode(self, view: View, stored: str, width: int) -> str:
        if view.as_float:
            return self.convert(self.decode(replace(view, as_float=False), stored, width), "float", width)
        scalar, count = self.stored_type(view, width)
        lanes = self.lane_type(view)
        if view.dtype == F16 and scalar not in ("float", HALF):
            return self._half_bits("from", view, stored, width)
        if scalar == PAIR:
            return stored if lanes == PAIR else f"{self._pair_helper('pair_to_nearest_int')}({stored})"
        if count < width or (scalar == "uint" and view.dtype.kind == "i"):
            value = f"{self.helper(f'unpack_{view.dtype.name}x{width}', 'unpack', view=view, width=width)}({stored})"
        else:
            value = stored if scalar == lanes else self.convert(stored, lanes, width)
        zero = self._zero_point(view.zero) if view.zero is not None and view.packs is None else view.zero_point
        return f"({value} - {zero})" if zero else value

    def encode(self, view: View, value: str, width: int) -> str:
        scalar, count = self.stored_type(view, width)
        if view.dtype == F16 and scalar != HALF:
            return self._half_bits("to", view, value, width)
        if scalar == PAIR:
            return value if self.lane_type(view) == PAIR else f"{self._pair_helper('pair_from_int')}({value})"
        if view.saturates:
            name = f"saturated_{view.dtype.name}x{width}"
            self.helper(name, "saturated", template="macros/inline_ptx.jinja", view=view, width=width)
            return f"{name}({value})"
        if count < width:
            return f"{self.helper(f'pack_{view.dtype.name}x{width}', 'pack', view=view, width=width)}({value})"
        return value if scalar == self.lane_type(view) else self.convert(value, scalar, width)

    def _half_bits(self, direction: str, view: View, value: str, width: int) -> str:
        """Converts lanes "from" the integers that hold f16 elements, or "to" them."""
        count = width if width > 1 else ""
        name = f"half{count}_{direction}_bits" if view.half else f"{direction}_half{count}"
        macro = f"half_{direction}_bits" if view.half else f"{direction}_half"
        return f"{self.helper(name, macro, template=self.template, view=view, width=width)}({value})"

    def _pair_helper(self, name: str) -> str:
        return self.helper(name, name, template="macros/pairs.jinja")


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)
