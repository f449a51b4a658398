"""Questions to a driver about a device. A description is made from the answers alone, wherever the device is."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple


class Topic(IntEnum):
    """The driver function that is asked. `kw_topic` in native/runtime.h has the same numbers, and explains them."""

    CL_DEVICE = 1
    CL_PLATFORM = 2
    GL_STRING = 16
    GL_INTEGER = 17
    GL_INTEGER64 = 18
    GL_INDEXED_INTEGER = 19
    GL_PRECISION = 20
    VK_PROPERTIES = 32
    VK_FEATURES = 33
    VK_MEMORY = 34
    VK_QUEUE_FAMILIES = 35
    VK_EXTENSIONS = 36
    VK_MATRICES = 37


class Question(NamedTuple):
    topic: Topic
    #: The API's own number for what is asked, and its second parameter if it has one.
    name: int = 0
    detail: int = 0


class Answers(dict[Question, bytes]):
    """The driver's bytes. A question that it refused has none, which reads as 0 or as empty text."""

    def __missing__(self, question: Question) -> bytes:
        return b""

    def number(self, question: Question) -> int:
        return int.from_bytes(self[question][:8], "little")

    def numbers(self, question: Question, width: int) -> list[int]:
        content = self[question]
        return [int.from_bytes(content[at : at + width], "little") for at in range(0, len(content), max(width, 1))]

    def text(self, question: Question) -> str:
        return self[question].partition(b"\0")[0].decode(errors="replace").strip()


#: Puts several questions to one device's driver at once, since through an agent each call costs a round trip.
Ask = Callable[[Iterable[Question]], Answers]
