"""The step of an 8-bit product: the dot product of two words of four bytes, added to a sum."""

from typing import NamedTuple

from kernwright.codegen.dialect import Dialect
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import DType

#: The features that come with an instruction for it.
INSTRUCTIONS = (Feature.INTEGER_DOT_PRODUCT, Feature.X86_VNNI, Feature.PTX_MMA)


class Dot(NamedTuple):
    left_is_signed: bool
    right_is_signed: bool
    #: One of INSTRUCTIONS, or None for plain integers.
    instruction: Feature | None

    @staticmethod
    def of(left: DType, right: DType, device: DeviceInfo, native: bool) -> "Dot":
        instruction = next(filter(device.has, INSTRUCTIONS)) if native else None
        return Dot(left.kind == "i", right.kind == "i", instruction)

    @property
    def left_shift(self) -> int:
        """What is added to each left value. VNNI multiplies only unsigned by signed, so one side may have to change."""
        if self.instruction != Feature.X86_VNNI or self.left_is_signed != self.right_is_signed:
            return 0
        return 128 if self.left_is_signed else -128

    def add(self, dialect: Dialect, total: str, left: str, right: str, width: int) -> str:
        """The statement that adds the products of one word with a vector of words to a vector of sums."""
        if self.instruction == Feature.INTEGER_DOT_PRODUCT:
            dialect.extensions.add("GL_EXT_spirv_intrinsics")
        name = dialect.helper(f"add_dot{width}", "add_dot", template="matmul/dot.jinja", dot=self, width=width)
        return f"{total} = {name}({total}, {left}, {right});"
