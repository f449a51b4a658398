"""Concats that only shuffle one tensor, as a roll does, become one gather by a table that is made here."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeGuard

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.graph.index_map import IndexMap, certain
from kernwright.graph.ir import Call, Compute, Concat, Graph, Node, Tensor, Value
from kernwright.operators import ALL_OPERATORS

#: The table is first made with an entry for each element.
_MOST_ELEMENTS = 2**25
_MOST_MOVES = 6


class _Shuffle(NamedTuple):
    source: Tensor
    #: For each element of the result, its position in the source.
    positions: HostArray
    names: tuple[str, ...]


def with_tables(graph: Graph) -> Graph:
    writers, sole = graph.writers(), graph.sole_readers()

    def converted(node: Node) -> Node:
        tensor = node.writes[0]
        source, *others = _sources(tensor, writers) if isinstance(node, Concat) else [tensor]
        if others or source is tensor or source.size > _MOST_ELEMENTS:
            return node
        shuffle = _shuffle(tensor, source, writers)
        reads = [value for value in sole[tensor].inputs.values() if value.tensor is tensor] if tensor in sole else []
        return _gather(shuffle, reads[0] if len(reads) == 1 and reads[0].inverse else node.outputs[0])

    return graph.with_nodes(map(converted, graph.nodes))


def _is_shuffle(node: Node | None) -> TypeGuard[Node]:
    """A part that is a whole tensor costs no copy in a concat, so such a concat is left alone."""
    if isinstance(node, Concat):
        return not any(part.inverse for part in node.inputs.values())
    return isinstance(node, Compute) and node.is_copy


def _sources(tensor: Tensor, writers: Mapping[Tensor, Node], depth: int = _MOST_MOVES) -> set[Tensor]:
    """What a few shuffles make it from."""
    node = writers.get(tensor)
    if not depth or not _is_shuffle(node) or tensor.size > _MOST_ELEMENTS:
        return {tensor}
    return {source for own in node.reads for source in _sources(own, writers, depth - 1)}


def _shuffle(tensor: Tensor, source: Tensor, writers: Mapping[Tensor, Node]) -> _Shuffle:
    if tensor is source:
        return _Shuffle(source, np.arange(source.size, dtype=np.int32), ())
    node = writers[tensor]
    earlier = {own: _shuffle(own, source, writers) for own in node.reads}
    parts = [value.map.take(earlier[value.tensor].positions) for value in node.inputs.values()]
    positions = np.concatenate(parts, node.axis) if isinstance(node, Concat) else parts[0]
    names = dict.fromkeys((*(name for own in earlier.values() for name in own.names), *node.names))
    return _Shuffle(source, certain(node.outputs[0].inverse).take(positions.reshape(-1)).reshape(-1), tuple(names))


def _gather(shuffle: _Shuffle, view: Value) -> Node:
    """It makes the elements in the order of `view`, and moves whole runs of those that stay together."""
    positions = view.map.take(shuffle.positions).reshape(-1)
    starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
    run = math.gcd(shuffle.source.size, positions.size, int(np.gcd.reduce([*starts, *positions[starts]])))
    table = Value.constant(f"the table of {shuffle.names[0]}", (positions[::run] // run).reshape(1, -1, 1, 1))
    output = view.reshaped((1, positions.size // run, run))
    if output is None:
        return _gather(shuffle, Value(view.tensor, IndexMap.dense(view.tensor.shape)))
    x = Value(shuffle.source, IndexMap.dense((1, shuffle.source.size // run, run)))
    return Call(shuffle.names, {"x": x, "indices": table}, (output,), ALL_OPERATORS["gather"], {"axis": 1})
