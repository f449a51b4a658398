"""Makes and combines Compute nodes. All fusion is built on `inlined` and `pulled_back`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kernwright.core.expression import Expr, load, loads_of, substituted
from kernwright.graph.index_map import IndexMap, certain, common_shape
from kernwright.graph.ir import Compute, Node, Tensor, Value


class Operands:
    """Names the views that expressions read. Equal views get one name."""

    def __init__(self) -> None:
        self._loads: dict[Value, Expr] = {}

    def load(self, value: Value) -> Expr:
        return self._loads.setdefault(value, load(f"operand{len(self._loads)}", value.dtype))

    def bind(self, result: Expr, values: Mapping[str, Value]) -> Expr:
        return substituted([result], {name: self.load(value) for name, value in values.items()})[0]

    @property
    def values(self) -> dict[str, Value]:
        return {own.value: value for value, own in self._loads.items()}


def row_map(shape: Sequence[int], axes: Collection[int]) -> IndexMap:
    """From each point to the number of its row."""
    return IndexMap.dense([1 if axis in axes else extent for axis, extent in enumerate(shape)]).expanded(shape)


def compute_node(
    names: Sequence[str],
    inputs: Mapping[str, Value],
    outputs: Mapping[Value, Expr],
    rows: Sequence[IndexMap] = (),
) -> Compute | None:
    """The normal form of a node whose views have one shape: that is split until they are plain, and operands are
    named in their order of use. `rows` holds the row map of each reduction. None if one kernel cannot do all of it.
    """
    used = loads_of(outputs.values())
    shape = common_shape([*(inputs[name].map for name in used), *(value.map for value in outputs), *rows])
    if shape is None:
        return None

    def split(value: Value) -> Value:
        return value if value.shape == shape else Value(value.tensor, certain(value.map.reshaped(shape)))

    axes, *others = {certain(own.reshaped(shape)).repeated_axes for own in rows} or [()]
    stores = tuple(map(split, outputs))
    if others or any(store.map.repeated_axes not in ((), axes) or not store.collapsed().inverse for store in stores):
        return None
    renamed = {name: load(f"x{position or ''}", own.dtype) for position, (name, own) in enumerate(used.items())}
    operands = {renamed[name].value: split(inputs[name]) for name in used}
    results = tuple(substituted(list(outputs.values()), renamed))
    return Compute(tuple(dict.fromkeys(names)), operands, stores, results, axes)


def copy_node(name: str, source: Value, target: Value) -> Compute:
    """It converts between the float types too. One of the two views must be plain."""
    node = compute_node([name], {"x": source}, {target: load("x", source.dtype)})
    assert node is not None
    return node


def inlined(consumer: Compute, producer: Compute, kept: Collection[Tensor] = ()) -> Compute | None:
    """The consumer, computing for itself what it read from the producer. It also stores the `kept` tensors of those."""
    if producer.axes and consumer.size != producer.size:
        if producer.size % consumer.size or consumer.axes:
            return None
        consumer = _repeated(consumer, producer.size // consumer.size)
    made = {store.tensor: (store, result) for store, result in zip(producer.outputs, producer.results, strict=True)}
    operands, loads, more = Operands(), dict[str, Expr](), dict[Value, Expr]()
    rows = [row_map(consumer.shape, consumer.axes)] if consumer.axes else []
    for name, value in consumer.inputs.items():
        if value.tensor not in made:
            loads[name] = operands.load(value)
            continue
        store, result = made[value.tensor]
        points = _points_read(store, value, each_once=bool(producer.axes))
        moved = points and _seen_through(producer, points)
        if not points or not moved:
            return None
        loads[name] = operands.bind(result, moved.inputs)
        if not more:
            pairs = zip(moved.outputs, producer.results, strict=True)
            more = {own: operands.bind(result, moved.inputs) for own, result in pairs if own.tensor in kept}
        if producer.axes:
            if (own_rows := row_map(producer.shape, producer.axes).seen_through(points)) is None:
                return None
            rows.append(own_rows)
    outputs = dict(zip(consumer.outputs, substituted(consumer.results, loads), strict=True)) | more
    node = compute_node((*producer.names, *consumer.names), operands.values, outputs, rows)
    return node and replace(node, needs_stored_inputs=consumer.needs_stored_inputs or producer.needs_stored_inputs)


def pulled_back(consumer: Compute, written: Value) -> tuple[str, Node] | None:
    """An elementwise node's views in the shape in which one of its inputs was written, after that input's name."""
    names = [name for name, value in consumer.inputs.items() if value.tensor is written.tensor]
    if consumer.axes or len(consumer.outputs) != 1 or len(names) != 1:
        return None
    back = consumer.inputs[names[0]].inverse
    points = back and back.seen_through(written.map)
    moved = points and _seen_through(consumer, points)
    return (names[0], moved) if moved else None


def _seen_through(node: Node, points: IndexMap) -> Node | None:
    inputs = {name: seen for name, value in node.inputs.items() if (seen := value.seen_through(points))}
    outputs = tuple(seen for value in node.outputs if (seen := value.seen_through(points)))
    whole = len(inputs) == len(node.inputs) and len(outputs) == len(node.outputs)
    return Node(node.names, inputs, outputs) if whole else None


def _repeated(node: Compute, count: int) -> Compute:
    """With one more axis, along which nothing changes: work on the results of rows joins the rows' own shape."""

    def longer(value: Value) -> Value:
        return Value(value.tensor, IndexMap(value.map.offset, (*value.map.axes, ((count, 0),))))

    inputs = {name: longer(value) for name, value in node.inputs.items()}
    return replace(node, inputs=inputs, outputs=tuple(map(longer, node.outputs)))


def _points_read(store: Value, read: Value, each_once: bool) -> IndexMap | None:
    """From each point of the reader to a point of the writer at which the element that it reads is computed.

    A reduction needs its whole row, so there the points that share an element are matched up one to one.
    """
    if not each_once:
        return certain(store.inverse).seen_through(read.map)
    numbered = _with_repeats_numbered(read)
    if read.map.repeats != store.map.repeats or not numbered.inverse():
        return None
    return certain(_with_repeats_numbered(store).inverse()).seen_through(numbered)


def _with_repeats_numbered(value: Value) -> IndexMap:
    """As if the tensor had a copy after it for each time that the view repeats it."""
    shape, strides, repeated = value.shape, list(value.map.strides), value.map.repeated_axes
    for position, axis in enumerate(repeated):
        strides[axis] = value.tensor.size * math.prod(shape[later] for later in repeated[position + 1 :])
    return IndexMap.strided(shape, strides, value.map.offset)
