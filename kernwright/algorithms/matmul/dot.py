"""The step of an 8-bit product: the dot product of two words of four bytes, added to a sum."""

from typing import NamedTuple

from kernwright.codegen.dialect import Dialect
from kernwright.core.device_info import DeviceInfo, Feature

#: The features that come with an instruction for it.
INSTRUCTIONS = (Feature.INTEGER_DOT_PRODUCT, Feature.X86_VNNI, Feature.PTX_MMA)


def dot_instruction(device: DeviceInfo) -> Feature | None:
    return next(filter(device.has, INSTRUCTIONS), None)


class Dot(NamedTuple):
    left_is_signed: bool
    right_is_signed: bool
    #: One of INSTRUCTIONS, cooperative matrices, or None for plain integers.
    instruction: Feature | None

    @property
    def left_shift(self) -> int:
        """What is added to each left value, by flipping its top bit, so that the instruction takes the two types.

        VNNI multiplies only unsigned by signed. Most devices' cooperative matrices take only two of a kind.
        """
        alike = self.left_is_signed == self.right_is_signed
        flips = self.instruction == (Feature.X86_VNNI if alike else Feature.COOPERATIVE_MATRIX)
        return (128 if self.left_is_signed else -128) * flips

    def add(self, dialect: Dialect, total: str, left: str, right: str, width: int) -> str:
        """The statement that adds the products of one word with a vector of words to a vector of sums."""
        name = dialect.helper(f"add_dot{width}", "add_dot", template="matmul/dot.jinja", dot=self, width=width)
        return f"{total} = {name}({total}, {left}, {right});"

    def add_lanewise(self, dialect: Dialect, total: str, left: str, right: str) -> str:
        """The same where both are vectors of four words. It needs a GPU's instruction."""
        name = dialect.helper("add_dots", "add_dots", template="matmul/dot.jinja", dot=self)
        return f"{total} = {name}({total}, {left}, {right});"
