"""GLSL for Vulkan: the shaders of OpenGL ES, with real 8- and 16-bit types where the device has them."""

from kernwright.codegen.dialect import HALF, WORD
from kernwright.codegen.glsl import GLSL
from kernwright.codegen.view import View
from kernwright.core.device_info import Feature
from kernwright.core.dtypes import F16
from kernwright.core.tensor import MAX_ALIGNMENT

_STORAGE = {1: Feature.STORAGE_8BIT, 2: Feature.STORAGE_16BIT}


class VulkanGLSL(GLSL):
    version = "450"
    has_push_constants = True
    texture_type = "textureBuffer"
    texture_extensions = ()
    barrier = "barrier();"  # In SPIR-V it orders shared memory too.

    def precise(self) -> str:
        return "precise "

    def type(self, scalar: str, width: int = 1) -> str:
        if scalar != HALF:
            return super().type(scalar, width)
        self.extensions.add("GL_EXT_shader_explicit_arithmetic_types_float16")
        return f"f16vec{width}" if width > 1 else "float16_t"

    def widest_piece(self, view: View, vector_width: int) -> int:
        """No vector has more than four lanes, but four words can hold several vectors of narrow elements."""
        is_widest = vector_width == self.device.max_vector_width == 4 and not (view.local or view.texture)
        return max(MAX_ALIGNMENT // view.itemsize, 4) if is_widest else vector_width

    def stored_type(self, view: View, width: int) -> tuple[str, int]:
        if view.dtype == F16 and width == 1 and self.device.has(Feature.HALF_ARITHMETIC) and self._is_stored(view):
            self.type(HALF)
            return HALF, 1
        return super().stored_type(view, width)

    def fetch(self, view: View, address: str, width: int) -> str:
        if view.local and view.dtype == F16 and width > 1:
            halves = self._shared_places(view, address, width)
            pairs = zip(halves[::2], halves[1::2], strict=True)
            return self.construct("uint", width // 2, [f"packFloat2x16(f16vec2({a}, {b}))" for a, b in pairs])
        if view.local or width > 1 or not self._is_stored(view):
            return super().fetch(view, address, width)
        element = self._element(view, address)
        return element if self.stored_type(view, 1)[0] == HALF else f"uint({element})"

    def put(self, view: View, address: str, width: int, stored: str) -> str:
        if view.local and view.dtype == F16 and width > 1:
            return "\n".join(
                f"{place} = unpackFloat2x16({self.lane(stored, width // 2, at // 2)}).{'xy'[at % 2]};"
                for at, place in enumerate(self._shared_places(view, address, width))
            )
        if view.local or width > 1 or not self._is_stored(view):
            return super().put(view, address, width, stored)
        value = stored if self.stored_type(view, 1)[0] == HALF else f"uint{8 * view.itemsize}_t({stored})"
        return f"{self._element(view, address)} = {value};"

    def _is_stored(self, view: View) -> bool:
        """Whether a narrow element can be accessed alone. Otherwise it takes two atomics to write one."""
        return view.itemsize < WORD and self.device.has(_STORAGE[view.itemsize]) and view.name not in self.bundled

    def _element(self, view: View, address: str) -> str:
        bits, is_half = 8 * view.itemsize, self.stored_type(view, 1)[0] == HALF
        self.extensions.add(f"GL_EXT_shader_{bits}bit_storage")
        array = f"{view.name}_{bits}bit"
        self.arrays.setdefault(view.name, {})[array] = self.type(HALF) if is_half else f"uint{bits}_t"
        return f"{array}[{view.name}_offset + {address}]"
