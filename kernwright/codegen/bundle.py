"""Tensors that a kernel reads from one shared buffer, on a device that binds too few for each to have its own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kernwright.codegen.dialect import round_up
from kernwright.codegen.view import View
from kernwright.core.plan import Launch
from kernwright.core.tensor import MAX_ALIGNMENT

#: The name of the buffer in a shader.
BUNDLE = "bundle"


class Member(NamedTuple):
    name: str
    itemsize: int
    #: The elements that are copied, counted from the tensor's first.
    reach: range
    #: Where in the bundle that first element lies, in elements. It is as well aligned as any tensor.
    offset: int

    @property
    def end(self) -> int:
        """In bytes."""
        return round_up((self.offset + self.reach.stop) * self.itemsize, MAX_ALIGNMENT)


@dataclass(frozen=True)
class BundledLaunch(Launch):
    """It reads the buffer BUNDLE, which other launches have yet to fill."""

    members: tuple[Member, ...] = ()


def members_of(views: Iterable[View]) -> dict[str, Member]:
    members, end = {}, 0
    for view in views:
        assert view.tensor is not None
        size, reach = view.tensor.itemsize, view.tensor.reach
        first = round_up(end - reach.start * size, MAX_ALIGNMENT) // size
        members[view.name] = Member(view.name, size, reach, first)
        end = members[view.name].end
    return members
