"""The file of weights. Tensors with equal bytes, in one variant or in several, are in it once."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import HostArray

_WORDS_AT_ONCE = 1 << 20
_MIXER = 0x9E3779B97F4A7C15


class Place(NamedTuple):
    start: int
    checksum: int


class Weights:
    def __init__(self, file_name: str, variants: Iterable[Mapping[str, HostArray]]) -> None:
        self.file_name, self.content = file_name, bytearray()
        self._places: dict[int, Place] = {}
        by_content: dict[bytes, Place] = {}
        for values in (values for weights in variants for values in weights.values()):
            content = values.tobytes()
            if (key := hashlib.sha256(content).digest()) not in by_content:
                by_content[key] = Place(len(self.content), checksum(content))
                self.content += content
            self._places[id(values)] = by_content[key]

    def place(self, values: HostArray) -> Place:
        """Of one of the arrays that the variants hold."""
        return self._places[id(values)]


def checksum(content: bytes) -> int:
    """As kw_checksum in native/library/checksum.c."""
    words = np.frombuffer(content + bytes(-len(content) % 4), "<u4")
    total, total_of_totals = 1, 0
    for at in range(0, words.size, _WORDS_AT_ONCE):
        totals = np.cumsum(words[at : at + _WORDS_AT_ONCE], dtype=np.uint64)
        total_of_totals += total * totals.size + int(totals.sum(dtype=np.uint64))
        total += int(totals[-1])
    return (total * _MIXER + total_of_totals) % 2**64
