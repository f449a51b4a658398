"""OpenCL C 1.2."""

from collections.abc import Sequence

from kernwright.codegen.dialect import HALF, PAIR, TEXEL, WORD, Dialect, round_up
from kernwright.codegen.view import View
from kernwright.core.device_info import Feature
from kernwright.core.dtypes import F32
from kernwright.core.errors import UnsupportedError
from kernwright.core.tensor import MAX_ALIGNMENT

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_COMPARISONS = {"less": "<", "equal": "==", "isnan": "!="}


class OpenCL(Dialect):
    template = "dialects/opencl.jinja"
    suffix = ".cl"
    inline = "static inline "
    const = "const "
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"
    local_id = "get_local_id(0)"
    group_id = built_in_group = "get_group_id(0)"
    built_in_item = "get_global_id(0)"
    infinity = "INFINITY"
    nan = "NAN"
    precise_functions = (
        *("fmod", "log", "sin", "cos", "tan", "asin", "acos", "atan"),
        *("sinh", "cosh", "asinh", "acosh", "atanh"),
    )

    @property
    def _unaligned(self) -> bool:
        return self.device.has(Feature.UNALIGNED_VECTORS)

    def type(self, scalar: str, width: int = 1) -> str:
        if scalar == "long" and not self.device.has(Feature.SIZED_INTEGERS):
            raise UnsupportedError(f"{self.device.name} has no 64-bit integers, so it cannot index a tensor this large")
        if scalar == HALF:
            self.extensions.add("cl_khr_fp16")
        return f"{scalar}{width}" if width > 1 else "uint2" if scalar == PAIR else scalar

    def construct(self, scalar: str, width: int, parts: Sequence[str]) -> str:
        return f"({scalar}{width})({', '.join(parts)})" if width > 1 else parts[0]

    def convert(self, value: str, scalar: str, width: int = 1) -> str:
        return f"convert_{scalar}{width}({value})" if width > 1 else f"({scalar})({value})"

    def reinterpret(self, value: str, scalar: str, width: int = 1) -> str:
        return f"as_{self.type(scalar, width)}({value})"

    def swizzle(self, variable: str, width: int, positions: Sequence[int]) -> str:
        return f"{variable}.s{''.join(f'{position:x}' for position in positions)}"

    def if_less(self, left: str, right: str, then: str, otherwise: str, width: int) -> str:
        return f"{left} < {right} ? {then} : {otherwise}"

    def test(self, function: str, operands: Sequence[str], width: int) -> str:
        """In a vector, true is -1."""
        outcome = f"({operands[0]} {_COMPARISONS[function]} {operands[-1]})"
        return f"(-{outcome})" if width > 1 else outcome

    def choose(self, condition: str, then: str, otherwise: str, width: int) -> str:
        return f"({condition} != 0 ? {then} : {otherwise})"

    def function(self, name: str) -> str:
        return name

    def nearest_int(self, value: str, width: int) -> str:
        """Adding 1.5 * 2**23 leaves the whole number in a float's low bits, for less than a conversion costs.

        That needs sums that round to nearest, which OpenCL's embedded profile does not promise.
        """
        if self.device.kind != "cpu" and not self.device.has(Feature.PTX_MMA):
            return super().nearest_int(value, width)
        return f"({self.reinterpret(f'{value} + 0x1.8p23f', 'int', width)} - 0x4b400000)"

    def rescale(self, width: int) -> str:
        """A 64-bit product takes a third of the steps, but a phone's GPU has to emulate it."""
        if not (self.device.has(Feature.SIZED_INTEGERS) and (self._unaligned or self.device.has(Feature.PTX_MMA))):
            return super().rescale(width)
        return self.helper(f"rescale_{self.type('int', width)}", "wide_rescale", template=self.template, width=width)

    def use_subgroups(self) -> None:
        """NVIDIA's compiler has no extension for them, but its warps are in order and PTX can shuffle."""
        if not self.device.has(Feature.PTX_MMA):
            self.extensions.add("cl_intel_subgroups")
            self.local_id = f"get_sub_group_id() * {self.device.subgroup_size} + get_sub_group_local_id()"

    def shuffle_xor(self, variable: str, width: int, mask: int) -> str:
        if not self.device.has(Feature.PTX_MMA):
            return f"intel_sub_group_shuffle_xor({variable}, {mask}u)"
        name = self.inline_ptx("from_neighbour")
        return self.construct(
            "float", width, [f"{name}({self.lane(variable, width, at)}, {mask})" for at in range(width)]
        )

    def element_type(self, view: View) -> str:
        """f16 is held as its bits, which needs no cl_khr_fp16."""
        if view.dtype == F32:
            return "float"
        if self._is_pair(view):
            return self.type(PAIR)
        return "u" * (view.dtype.kind != "i") + _INTEGERS[view.itemsize]

    def _is_pair(self, view: View) -> bool:
        return view.itemsize == 8 and not (view.bits and self.device.has(Feature.SIZED_INTEGERS))

    def lane_type(self, view: View) -> str:
        # A GPU's registers are words, and a CPU's vector registers shuffle narrow elements as they are.
        if view.bits and not self._is_pair(view) and (self._unaligned or view.itemsize >= WORD):
            return self.element_type(view)
        return super().lane_type(view)

    def can_access(self, view: View, width: int, alignment: int) -> bool:
        if self._is_pair(view):
            return width == 1
        if view.texture and width >= TEXEL:
            return width == TEXEL and TEXEL * view.itemsize <= alignment
        return self._unaligned or width * view.itemsize <= min(alignment, MAX_ALIGNMENT)

    def stored_type(self, view: View, width: int) -> tuple[str, int]:
        if self._is_pair(view):
            return PAIR, 1
        if self.is_texel(view, width):
            return self.lane_type(view), width
        # GPU compilers split a vector of narrow elements into several accesses, but keep a vector of words whole.
        if not self._unaligned and view.itemsize < WORD <= width * view.itemsize:
            return "uint", width * view.itemsize // WORD
        return self.element_type(view), width

    def fetch(self, view: View, address: str, width: int) -> str:
        if self.is_texel(view, width):
            self.textures[view.name] = view
            texel = f"((int){view.name}_offset + {address}) >> 2"
            return f"read_image{'h' if view.half else 'f'}({view.name}_texels, {texel})"
        return self._place(view, address, width, "const ")

    def put(self, view: View, address: str, width: int, stored: str) -> str:
        return f"{self._place(view, address, width, '')} = {stored};"

    def _place(self, view: View, address: str, width: int, qualifier: str) -> str:
        """A pointer cast, since vloadN is split into scalars by some compilers and not inlined by others."""
        if width == 1:
            return f"{view.name}[{address}]"
        piece = self.type(*self.stored_type(view, width))
        if self._unaligned:
            piece = self.helper(f"unaligned_{piece}", "unaligned", template=self.template, vector=piece, view=view)
        return f"*({'local' if view.local else 'global'} {qualifier}{piece} *)&{view.name}[{address}]"

    def launch_size(self, items: int, local_size: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        if local_size:
            return (round_up(items, local_size),), (local_size,)
        # The driver can only choose a divisor of the grid, so give it some.
        return (round_up(items, 256 if items > 4096 else 8),), None
