"""Where the reader of a tensor would like to find it. A node that writes it there saves a copy."""

import itertools
from collections.abc import Sequence

from kernwright.api.describing import signature_of
from kernwright.graph.index_map import IndexMap
from kernwright.graph.ir import Call, Concat, Graph, Node, Tensor, Value
from kernwright.graph.passes.places import Place, Storage

CHANNELS_LAST = (0, 2, 3, 1)
#: An image of so few channels is read one element at a time in either layout, so a copy would gain nothing.
_FEW_CHANNELS = 4


def takes_layout(node: Node) -> bool:
    return isinstance(node, Call) and node.op.has_layout and "layout" in signature_of(node.op).parameters


def must_follow_layout(call: Call, name: str) -> bool:
    """A convolution reads each element many times, so an image in the wrong memory order is worth copying first."""
    return call.op.rereads and name == "x" and call.inputs[name].shape[1] > _FEW_CHANNELS


def parts_of(concat: Concat, whole: Place) -> list[tuple[Value, Place]]:
    """Each input with its part of a plain place."""
    values = list(concat.inputs.values())
    edges = itertools.pairwise(itertools.accumulate((value.shape[concat.axis] for value in values), initial=0))
    places = (Place(whole.storage, whole.map.cut(concat.axis, range(*edge))) for edge in edges)
    return list(zip(values, places, strict=True))


class Wishes:
    """The graph's outputs are served first, then concats, and then operators, the last ones first."""

    def __init__(self, graph: Graph, layout: str, outputs: Sequence[Storage]) -> None:
        self.image_order = CHANNELS_LAST if layout == "NHWC" else (0, 1, 2, 3)
        self._images: set[Tensor] = set()
        self._places: dict[Tensor, Place] = {}
        #: Those that only an operator has asked for. Any other place may do just as well.
        self._asked: dict[Tensor, Place] = {}
        for node in graph.nodes:
            follows = not isinstance(node, Call) or node.op.per_axis
            if takes_layout(node) or (follows and any(map(self.is_image, node.inputs.values()))):
                self._images.update(value.tensor for value in node.outputs if _keeps_image_axes(value))
        for value, storage in zip(graph.outputs.values(), outputs, strict=True):
            _wish(self._places, value, Place.of(storage))
        for node in reversed(graph.nodes):
            if isinstance(node, Concat):
                self._place_concat(node)
            elif isinstance(node, Call):
                self._ask(node)

    def of(self, value: Value) -> Place | None:
        """For a view that a node writes."""
        place = self._places.get(value.tensor) or self._asked.get(value.tensor)
        return place and place.seen_through(value.map)

    def is_image(self, value: Value) -> bool:
        """Whether it comes from an operator on images, with the axes that it had there."""
        return value.tensor in self._images and _keeps_image_axes(value)

    def _ask(self, call: Call) -> None:
        for name, value in call.arguments.items():
            if value.is_constant or call.op.per_axis:
                continue
            if must_follow_layout(call, name):
                _wish(self._asked, value, Place.fresh(value.shape, value.dtype, self.image_order))
            # A mere transpose is left as it is: kernels take any strides.
            elif not takes_layout(call) and (value.map.is_dense or not value.map.is_plain or not call.op.takes_views):
                _wish(self._asked, value, Place.fresh(value.shape, value.dtype))

    def _place_concat(self, concat: Concat) -> None:
        [output] = concat.outputs
        order = self.image_order if self.is_image(output) else None

        def usable(place: Place | None) -> Place | None:
            return place if place and place.map.is_plain and (not order or place.map.lies_in(order)) else None

        given = self._places.get(output.tensor)
        whole = (
            usable(given and given.seen_through(output.map)) or self._side_by_side(concat) or usable(self.of(output))
        )
        self._places[output.tensor] = whole = whole or Place.fresh(output.shape, output.dtype, order)
        for value, part in parts_of(concat, whole):
            _wish(self._places, value, part)

    def _side_by_side(self, concat: Concat) -> Place | None:
        """The place of a concat whose parts a later one has already put next to each other, as in a dense block."""
        places = [self.of(value) if value.tensor in self._places else None for value in concat.inputs.values()]
        first, second, *_ = places
        if first is None or second is None or not first.map.is_plain:
            return None
        strides = list(first.map.strides)
        if first.map.shape[concat.axis] == 1:
            strides[concat.axis] = second.map.offset - first.map.offset
        whole = Place(first.storage, IndexMap.strided(concat.outputs[0].shape, strides, first.map.offset))
        fits = [part for _, part in parts_of(concat, whole)] == places
        return whole if fits and whole.map.repeats == 1 and _are_distinct(concat) else None


def _are_distinct(concat: Concat) -> bool:
    return len(concat.reads) == len(concat.inputs) and all(value.inverse for value in concat.inputs.values())


def _keeps_image_axes(value: Value) -> bool:
    moving = value.map.collapsed()
    return len(value.shape) == len(value.tensor.shape) == 4 and moving.lies_in(range(4))


def _wish(places: dict[Tensor, Place], value: Value, place: Place) -> None:
    if value.tensor not in places and (found := place.seen_through(value.inverse)):
        places[value.tensor] = found
