"""GLSL ES 3.10. It has no pointers and no narrow types, so buffers are arrays of words."""

from collections.abc import Sequence
from dataclasses import replace

from kernwright.codegen.bundle import BUNDLE
from kernwright.codegen.dialect import HALF, PAIR, WORD, Dialect, ceil_div
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, S32
from kernwright.core.errors import UnsupportedError

# NVIDIA's compiler was seen to misplace accesses whose constant offset is 64 MiB or more.
_FAR_BYTES = 1 << 23
_VECTORS = {"float": "vec", "int": "ivec", "uint": "uvec"}
_FUNCTIONS = {"rsqrt": "inversesqrt", "fabs": "abs", "fmax": "max", "fmin": "min", "rint": "roundEven"}
#: The operator for scalars, and the function for vectors.
_COMPARISONS = {"less": ("<", "lessThan"), "equal": ("==", "equal"), "isnan": ("", "isnan")}


class GLSL(Dialect):
    template = "dialects/glsl.jinja"
    suffix = ".comp"
    version = "310 es"
    #: The offsets of the buffers come in one block of push constants, and not as a uniform each.
    has_push_constants = False
    texture_type = "highp samplerBuffer"
    texture_extensions: tuple[str, ...] = ("GL_EXT_texture_buffer",)
    inline = ""
    const = ""  # GLSL ES keeps const for values that are known when it compiles
    barrier = "memoryBarrierShared();\nbarrier();"
    local_id = "gl_LocalInvocationID.x"
    group_id = "gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x"
    built_in_item, built_in_group = "gl_GlobalInvocationID.x", "gl_WorkGroupID.x"
    infinity = "uintBitsToFloat(0x7f800000u)"
    nan = "uintBitsToFloat(0x7fc00000u)"
    needs_precise = False

    def precise(self) -> str:
        """GLSL ES 3.10 has the word only by an extension, so it goes through a macro."""
        self.needs_precise = True
        return "PRECISE "

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        #: Per buffer, the arrays through which it is accessed, with their types. They share one binding.
        self.arrays: dict[str, dict[str, str]] = {}

    def type(self, scalar: str, width: int = 1) -> str:
        if scalar == PAIR:
            return "uvec2"
        if scalar == HALF:
            return f"mediump {self.type('float', width)}"
        if scalar not in _VECTORS:
            raise UnsupportedError("a shader has no 64-bit integers, so it cannot index a tensor this large")
        return f"{_VECTORS[scalar]}{width}" if width > 1 else scalar

    def construct(self, scalar: str, width: int, parts: Sequence[str]) -> str:
        return self.convert(", ".join(parts), scalar, width) if width > 1 else parts[0]

    def convert(self, value: str, scalar: str, width: int = 1) -> str:
        """A constructor takes no precision: its result has that of its arguments."""
        return f"{self.type(scalar, width).removeprefix('mediump ')}({value})"

    def reinterpret(self, value: str, scalar: str, width: int = 1) -> str:
        return f"{'uintBitsToFloat' if scalar == 'float' else 'floatBitsToUint'}({value})"

    def swizzle(self, variable: str, width: int, positions: Sequence[int]) -> str:
        return f"{variable}.{''.join('xyzw'[position] for position in positions)}"

    def if_less(self, left: str, right: str, then: str, otherwise: str, width: int) -> str:
        """Compilers turn a bare choice into min or max, which lose a NaN, so that is tested for by name."""
        less = f"{left} < {right}" if width == 1 else f"lessThan({left}, {right})"
        return f"mix(mix({otherwise}, {then}, {less}), {otherwise}, isnan({left} - {right}))"

    def test(self, function: str, operands: Sequence[str], width: int) -> str:
        symbol, name = _COMPARISONS[function]
        outcome = f" {symbol} ".join(operands) if symbol and width == 1 else f"{name}({', '.join(operands)})"
        return self.convert(outcome, "int", width)

    def choose(self, condition: str, then: str, otherwise: str, width: int) -> str:
        if width == 1:
            return f"({condition} != 0 ? {then} : {otherwise})"
        return f"mix({otherwise}, {then}, bvec{width}({condition}))"

    def function(self, name: str) -> str:
        return _FUNCTIONS.get(name, name)

    def use_subgroups(self) -> None:
        self.extensions |= {"GL_KHR_shader_subgroup_basic", "GL_KHR_shader_subgroup_shuffle"}
        self.local_id = f"gl_SubgroupID * {self.device.subgroup_size}u + gl_SubgroupInvocationID"

    def shuffle_xor(self, variable: str, width: int, mask: int) -> str:
        return f"subgroupShuffleXor({variable}, {mask}u)"

    def can_access(self, view: View, width: int, alignment: int) -> bool:
        if view.itemsize == 8:
            return width == 1
        return not view.local and WORD <= width * view.itemsize <= alignment

    def stored_type(self, view: View, width: int) -> tuple[str, int]:
        if view.itemsize == 8:
            return PAIR, 1
        if self.is_texel(view, width):
            return self.lane_type(view), width
        scalar = {F32: "float", S32: "int"}.get(view.dtype, "uint")
        return scalar, ceil_div(width * view.itemsize, WORD)

    def fetch(self, view: View, address: str, width: int) -> str:
        if self.is_texel(view, width):
            self.textures[view.name] = view
            self.extensions.update(self.texture_extensions)
            texel = f"texelFetch({view.name}_texels, ({view.name}_offset + {address}) >> 2)"
            return self.convert(texel, HALF, width) if view.half else texel
        if view.local:
            return self.construct(self.stored_type(view, width)[0], width, self._shared_places(view, address, width))
        if width * view.itemsize < WORD:
            return f"{self._part_of_word(view, 'read_part')}({view.name}_offset + {address})"
        return self._place(view, address, width)

    def put(self, view: View, address: str, width: int, stored: str) -> str:
        if view.local:
            places = enumerate(self._shared_places(view, address, width))
            return "\n".join(f"{place} = {self.lane(stored, width, lane)};" for lane, place in places)
        if width * view.itemsize < WORD:
            return f"{self._part_of_word(view, 'write_part')}({view.name}_offset + {address}, {stored});"
        return f"{self._place(view, address, width)} = {stored};"

    @staticmethod
    def _shared_places(view: View, address: str, width: int) -> list[str]:
        return [f"{view.name}[{address}{f' + {lane}' if lane else ''}]" for lane in range(width)]

    def _array(self, view: View, scalar: str, count: int) -> str:
        name = f"{view.name}_by{count}" if count > 1 else view.name
        self.arrays.setdefault(view.name, {})[name] = self.type(scalar, count)
        return name

    def _place(self, view: View, address: str, width: int) -> str:
        offset = f"{view.name}_offset" if view.packs is None else f"({view.name}_offset >> 2)"
        (scalar, count), element = self.stored_type(view, width), f"{offset} + {address}"
        piece = f"({element}) >> {width.bit_length() - 1}" if width > 1 else element
        if view.name not in self.bundled:
            return f"{self._array(view, scalar, count)}[{piece}]"
        self._array(replace(view, name=BUNDLE), "uint", 1)
        name = f"bundled_{self.type(scalar, count)}"
        return f"{self.helper(name, 'from_bundle', template=self.template, scalar=scalar, count=count)}({piece})"

    def _part_of_word(self, view: View, macro: str) -> str:
        holder = replace(view, name=BUNDLE) if view.name in self.bundled else view
        self._array(holder, "uint", 1)
        return self.helper(f"{macro}_of_{view.name}", macro, template=self.template, view=holder)

    def address(self, text: str, constant_bytes: int) -> str:
        if abs(constant_bytes) < _FAR_BYTES:
            return text
        return f"{self.helper('far', 'far', template=self.template)}({text})"

    def can_bundle(self, view: View) -> bool:
        return view.tensor is not None and view.name not in self.textures

    def binding_count(self, buffers: Sequence[View]) -> int:
        return sum(len(self.arrays.get(view.name, ())) for view in buffers)

    def launch_size(self, items: int, local_size: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """Folds the groups into rows, since one axis may hold as few as 65,535."""
        groups = ceil_div(items, local_size)
        rows = ceil_div(groups, self.device.max_groups or groups)
        return (ceil_div(groups, rows) * local_size, rows), (local_size, 1)
