"""From a graph to problems over places in memory. A tensor is copied only where no strides can show it as read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kernwright.core.errors import InvalidArgumentError
from kernwright.core.expression import load
from kernwright.core.problem import Problem
from kernwright.core.tensor import TensorSpec
from kernwright.graph.computes import row_map
from kernwright.graph.index_map import IndexMap, certain, common_shape
from kernwright.graph.ir import Call, Compute, Concat, Graph, Node, Tensor, Value, shared_array
from kernwright.graph.passes.places import Place, Storage
from kernwright.graph.passes.problems import Posed, call_problem, fused_problem, public_problem
from kernwright.graph.passes.wishes import Wishes, must_follow_layout, parts_of, takes_layout
from kernwright.operators import REGISTRY
from kernwright.operators.common.formulas import Formula


@dataclass(frozen=True, eq=False)
class Step:
    """One problem of a network."""

    name: str
    problem: Problem
    #: By the problem's names for its tensors.
    places: Mapping[str, Place]
    #: The node that it computes. A copy has none.
    node: Node | None = None
    #: The model's tensors that it leaves in memory, each in its own order of elements.
    results: dict[Tensor, Place] = field(default_factory=dict)


@dataclass(frozen=True)
class Schedule:
    layout: str
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    steps: tuple[Step, ...]


def lower(graph: Graph, layout: str) -> Schedule:
    return _Lowering(graph, layout).schedule()


class _Lowering:
    def __init__(self, graph: Graph, layout: str) -> None:
        self._graph, self._layout = graph, layout
        self._inputs = tuple(Storage("input", TensorSpec(tensor.shape, tensor.dtype)) for tensor in graph.inputs)
        self._outputs = tuple(Storage("output", value.spec) for value in graph.outputs.values())
        self._wishes = Wishes(graph, layout, self._outputs)
        #: Each map takes the tensor's elements in C order, whatever shape it has.
        self._places = dict(zip(graph.inputs, map(Place.of, self._inputs), strict=True))
        self._weights: dict[Value, Place] = {}
        self._copies: set[tuple[Place, Place]] = set()
        self._reordered: dict[tuple[Place, tuple[int, ...]], Place] = {}
        self._steps: list[Step] = []
        self._name = ""

    def schedule(self) -> Schedule:
        for node in self._graph.nodes:
            self._name = node.name
            try:
                self._lower(node)
            except InvalidArgumentError as error:
                raise type(error)(f"the layer {node.name!r}: {error}") from None
        for (name, value), storage in zip(self._graph.outputs.items(), self._outputs, strict=True):
            self._name = name
            self._copy(self._place(value), Place.of(storage))
        return Schedule(self._layout, self._inputs, self._outputs, tuple(self._steps))

    def _lower(self, node: Node) -> None:
        if isinstance(node, Call):
            self._call(node)
        elif isinstance(node, Concat):
            whole = self._wishes.of(node.outputs[0])
            assert whole is not None
            for value, part in parts_of(node, whole):
                self._copy(self._place(value), part)
            self._places[node.writes[0]] = whole
        elif isinstance(node, Compute) and not (node.is_copy and self._alias(node)):
            self._compute(node)

    def _add(self, posed: Posed, node: Node, written: Sequence[Place]) -> None:
        """`written` has the shapes of the node's outputs."""
        for value, place in zip(node.outputs, written, strict=True):
            back = certain(value.collapsed().inverse)
            self._places[value.tensor] = Place(place.storage, certain(place.map.collapsed().seen_through(back)))
        self._steps.append(Step(node.name, *posed, node, {tensor: self._places[tensor] for tensor in node.writes}))

    # Reading

    def _place(self, value: Value) -> Place:
        if value.is_constant:
            return self._constant(value)
        return self._places[value.tensor].seen_through(value.map) or self._in_c_order(value)

    def _in_c_order(self, value: Value) -> Place:
        """A view of a tensor that lies in C order needs no more runs than the view itself has."""
        whole = self._places[value.tensor]
        return Place((whole if whole.map.is_dense else self._in_order(whole)).storage, value.map)

    def _in_order(self, source: Place, order: Sequence[int] | None = None) -> Place:
        """A dense copy."""
        key = source, tuple(range(len(source.map.axes)) if order is None else order)
        if key not in self._reordered:
            self._reordered[key] = Place.fresh(source.map.shape, source.dtype, order)
            self._copy(source, self._reordered[key])
        return self._reordered[key]

    def _constant(self, value: Value, broadcasts: Sequence[int] | None = None) -> Place:
        """Stored as it is seen, and once along the axes that may broadcast."""
        stored = value.collapsed(broadcasts)
        if stored not in self._weights:
            data = shared_array(np.asarray(stored.data, order="C"))
            self._weights[stored] = Place.of(Storage("weights", stored.spec, data))
        place = self._weights[stored]
        return Place(place.storage, place.map.expanded(value.shape))

    # Copies

    def _alias(self, copy: Compute) -> bool:
        """The copy's result is its source, seen another way."""
        [source], [tensor] = copy.inputs.values(), copy.writes
        if source.is_constant or not (place := self._place(source).seen_through(copy.outputs[0].inverse)):
            return False
        self._places[tensor] = place
        for step in (step for step in self._steps[-1:] if source.tensor in step.results):
            step.results[tensor] = place
        return True

    def _copy(self, source: Place, target: Place) -> None:
        if source == target or not source.map.size or (source, target) in self._copies:
            return
        self._copies.add((source, target))
        shape = common_shape([source.map, target.map])
        assert shape is not None, "every target is plain"
        source, target = source.split(shape), target.split(shape)
        if source.map.repeats > 1:
            order = _completed(target.map.order, len(shape))
            formula = Formula([load("x", source.dtype)], tuple(shape[axis] for axis in order))
            posed: Posed | None = fused_problem(formula, {"x": source.permuted(order)}, [target.permuted(order)])
        else:
            axes = tuple(map(source.map.order.index, target.map.order)) or (0,)
            posed = call_problem(REGISTRY["transpose"], {"x": _as_stored(source)}, [_as_stored(target)], {"axes": axes})
        assert posed is not None
        self._steps.append(Step(self._name, *posed))

    # Calls

    def _call(self, call: Call) -> None:
        order, params = self._order_of(call), dict(call.params)
        if takes_layout(call):
            params["layout"] = self._layout
        params.update({name: tuple(params[name][axis] for axis in order) for name in call.op.per_axis})
        written = [self._target(call, value, _order_for(value, order)) for value in call.outputs]
        outputs = [place.permuted(_order_for(value, order)) for value, place in zip(call.outputs, written, strict=True)]

        def posed(may_broadcast: bool) -> Posed | None:
            inputs = {
                name: self._argument(call, name, _order_for(value, order), may_broadcast)
                for name, value in call.inputs.items()
            }
            return call_problem(call.op, inputs, outputs, params, call.epilogue if call.has_epilogue else None)

        found = posed(True) or posed(False)
        assert found is not None
        self._add(found, call, written)

    def _order_of(self, call: Call) -> Sequence[int]:
        """The order in which the operator gets the axes of its output, and of its inputs of that rank."""
        if takes_layout(call) or (call.op.per_axis and self._wishes.is_image(call.outputs[0])):
            return self._wishes.image_order
        return range(len(call.outputs[0].shape))

    def _target(self, call: Call, value: Value, order: Sequence[int]) -> Place:
        """A kernel that stored across its own layout would lose more than a copy costs."""
        own, wish = Place.fresh(value.shape, value.dtype, order), self._wishes.of(value)
        if wish is None or not wish.map.is_plain or not wish.seen_through(value.inverse):
            return own
        fits = wish.map.order[-1:] == own.map.order[-1:] if call.op.takes_views else wish.map.is_dense
        return wish if fits else own

    def _argument(self, call: Call, name: str, order: Sequence[int], may_broadcast: bool) -> Place:
        value = call.inputs[name].permuted(order)
        every = range(len(order))
        free = (
            every if name in call.operands else every[call.op.broadcasts.get(name, slice(0))] if may_broadcast else ()
        )
        if value.is_constant:
            return self._constant(value, free).collapsed(free)
        place = self._place(value).collapsed(free)
        usable = place.map.is_plain and place.map.repeats == 1 and (call.op.takes_views or place.map.is_dense)
        if usable and (place.map.lies_in(every) or not must_follow_layout(call, name)):
            return place
        return self._in_order(place)

    # Expressions

    def _compute(self, node: Compute) -> None:
        sources = {name: self._place(value) for name, value in node.inputs.items() if not value.is_constant}
        if common_shape([node.outputs[0].map, *(place.map for place in sources.values())]) is None:
            sources = {
                name: place if place.map.is_plain else self._in_c_order(node.inputs[name])
                for name, place in sources.items()
            }
        targets = self._wished_targets(node, sources)
        shape = common_shape([node.outputs[0].map, *(place.map for place in (*sources.values(), *targets.values()))])
        assert shape is not None
        sources = {name: place.split(shape) for name, place in sources.items()}
        stores = [certain(value.map.reshaped(shape)) for value in node.outputs]
        order = _walk_order(stores[0], [place.map for place in sources.values()])
        written = [
            targets[value].split(shape) if value in targets else _fresh_like(store, value, order)
            for value, store in zip(node.outputs, stores, strict=True)
        ]
        self._add(self._posed(node, sources, written, order), node, written)

    def _wished_targets(self, node: Compute, sources: Mapping[str, Place]) -> dict[Value, Place]:
        maps, targets = [node.outputs[0].map, *(place.map for place in sources.values())], {}
        for value in node.outputs:
            wish = self._wishes.of(value)
            shape = common_shape([*maps, wish.map]) if wish else None
            if not wish or shape is None or not wish.collapsed().seen_through(value.collapsed().inverse):
                continue
            # An elementwise kernel can transpose as it goes, where a row kernel would store lane by lane.
            store, *reads = (certain(own.reshaped(shape)) for own in maps[: len(sources) + 1])
            fastest = [axis for axis in _walk_order(store, reads) if shape[axis] > 1][-1:]
            if not node.axes or value.map.repeats > 1 or wish.split(shape).map.order[-1:] == fastest:
                targets[value] = wish
                maps.append(wish.map)
        return targets

    def _posed(
        self, node: Compute, sources: Mapping[str, Place], written: Sequence[Place], walk: Sequence[int]
    ) -> Posed:
        shape = written[0].map.shape
        reduced = certain(row_map(node.shape, node.axes).reshaped(shape))

        def in_order(order: Sequence[int]) -> tuple[Formula, dict[str, Place], list[Place]]:
            def operand(name: str, value: Value) -> Place:
                if name in sources:
                    return sources[name].permuted(order)
                return self._constant(Value(value.tensor, certain(value.map.reshaped(shape))).permuted(order))

            rows = reduced.permuted(order)
            inputs = {name: operand(name, value).collapsed() for name, value in node.inputs.items()}
            outputs = [place.permuted(order).collapsed() for place in written]
            return Formula(node.results, rows.shape, rows.repeated_axes), inputs, outputs

        image = len(shape) == 4 and any(map(self._wishes.is_image, node.outputs))
        usual = self._wishes.image_order if image else range(len(shape))
        return public_problem(*in_order(usual)) or fused_problem(*in_order(walk))


def _order_for(value: Value, order: Sequence[int]) -> Sequence[int]:
    return order if len(order) == len(value.shape) else range(len(value.shape))


def _completed(order: Sequence[int], rank: int) -> list[int]:
    """With the axes of extent 1 in front."""
    return [*(axis for axis in range(rank) if axis not in order), *order]


def _as_stored(place: Place) -> Place:
    """Its axes in memory order, less those of extent 1, though one always remains."""
    return place.permuted(place.map.order) if place.map.order else place.split((1,))


def _walk_order(store: IndexMap, reads: Sequence[IndexMap]) -> list[int]:
    """The memory order of the first input that is read in full, or else the output's own."""
    guide = next((own for own in reads if own.repeats == 1), store)
    return _completed(guide.order, len(store.axes))


def _fresh_like(store: IndexMap, value: Value, order: Sequence[int]) -> Place:
    """New memory for a view that a node writes, which may repeat along the reduced axes."""
    place = Place.fresh(store.collapsed().shape, value.dtype, order)
    return Place(place.storage, place.map.expanded(store.shape))
