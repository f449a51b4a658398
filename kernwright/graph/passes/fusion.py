"""Rewrites a graph to take fewer launches: folds constants into weights, and fuses steps into their producers."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from kernwright.core.tensor import TensorSpec
from kernwright.graph.ir import Graph, Node, Value
from kernwright.graph.passes.folding import affine_of, folded
from kernwright.operators import REGISTRY
from kernwright.operators.common.activations import parse_activation

#: Finds the node that made a value, provided that nothing else reads the value.
Producer = Callable[[Value], Node | None]


def fuse(graph: Graph) -> Graph:
    graph = _pruned(graph, (part for node in graph.nodes for part in _keeping_axes(_without_scalars(node))))
    # A gate shows only once its own steps have merged, and then frees its input to merge in turn.
    return _merged(_with_gates(_merged(_without_pads(graph))))


def _pruned(graph: Graph, nodes: Iterable[Node]) -> Graph:
    """The graph with these nodes, less those that no output depends on."""
    needed, kept = set(graph.outputs.values()), []
    for node in reversed(list(nodes)):
        if node.output in needed:
            needed.remove(node.output)
            needed.update(node.inputs.values())
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def _without_scalars(node: Node) -> Node:
    """Arithmetic with a constant number is a scale and a shift, which need no second input."""
    if node.op != "elementwise" or (affine := affine_of(node)) is None:
        return node
    params = {"function": "identity", "activation": node.params.get("activation")}
    return folded(replace(node, inputs={"a": affine.x}, params=params), affine) or node


def _keeping_axes(node: Node) -> list[Node]:
    """A mean keeps its axes, so that it can follow the layout, and a reshape drops them."""
    if node.op != "reduce_mean" or node.params.get("keepdims", True):
        return [node]
    shape = node.inputs["x"].shape
    axes = {axis % len(shape) for axis in node.params["axes"]}
    kept = replace(node.output, shape=tuple(1 if axis in axes else extent for axis, extent in enumerate(shape)))
    mean = replace(node, output=kept, params={**node.params, "keepdims": True})
    return [mean, Node(node.name, "reshape", {"x": kept}, node.output)]


def _without_pads(graph: Graph) -> Graph:
    pads = {node.output: node for node in graph.nodes if node.op == "pad" and _is_zero_border(node)}
    return _pruned(
        graph,
        (
            _padded(node, pads[node.inputs["x"]]) if node.op == "conv2d" and node.inputs["x"] in pads else node
            for node in graph.nodes
        ),
    )


def _is_zero_border(pad: Node) -> bool:
    before, after = pad.params["before"], pad.params["after"]
    zeros = pad.params.get("mode", "constant") == "constant" and pad.params.get("value", 0) == 0
    return bool(zeros and len(before) == 4 and not any((*before[:2], *after[:2])) and min(*before, *after) >= 0)


def _padded(conv: Node, pad: Node) -> Node:
    specs = {name: TensorSpec(value.shape, value.dtype) for name, value in conv.inputs.items()}
    own = REGISTRY[conv.op].problem(**specs, **conv.params).params["padding"]
    more = [pad.params[side][axis] for axis in (2, 3) for side in ("before", "after")]
    padding = tuple(one + other for one, other in zip(own, more, strict=True))
    return replace(conv, inputs={**conv.inputs, "x": pad.inputs["x"]}, params={**conv.params, "padding": padding})


def _merged(graph: Graph) -> Graph:
    """A merged node takes the place of the later of its two, where all of its inputs are ready."""
    uses = Counter([*graph.outputs.values(), *(value for node in graph.nodes for value in node.inputs.values())])
    made: dict[Value, Node] = {}

    def producer(value: Value) -> Node | None:
        return made.get(value) if uses[value] == 1 else None

    for node in graph.nodes:
        made[node.output] = _into_producer(node, producer) or _as_residual(node, producer) or node
    return _pruned(graph, map(_free_if_idle, made.values()))


def _into_producer(node: Node, producer: Producer) -> Node | None:
    affine = affine_of(node)
    earlier = affine and producer(affine.x)
    if not affine or not earlier or earlier.params.get("activation") is not None:
        return None
    if (merged := folded(earlier, affine)) is None:
        return None
    return replace(merged, output=node.output, params={**merged.params, "activation": node.params.get("activation")})


def _as_residual(node: Node, producer: Producer) -> Node | None:
    if not _is_function(node, "add") or _scale_and_shift(node) != (1, 0):
        return None
    for own, other in itertools.permutations(node.inputs.values()):
        earlier = producer(own)
        slot = earlier and {"conv2d": "residual", "gemm": "c"}.get(earlier.op)
        if not earlier or not slot or slot in earlier.inputs or earlier.params.get("activation") is not None:
            continue
        if own.shape == other.shape:
            params = {**earlier.params, "activation": node.params.get("activation")}
            params.update({"beta": 1.0} if slot == "c" else {})
            return replace(earlier, inputs={**earlier.inputs, slot: other}, output=node.output, params=params)
    return None


def _free_if_idle(node: Node) -> Node:
    scale, shift = _scale_and_shift(node)
    if _is_function(node, "identity") and node.params.get("activation") is None and _near(scale, 1) and shift == 0:
        return Node(node.name, "reshape", {"x": node.inputs["a"]}, node.output)
    return node


def _with_gates(graph: Graph) -> Graph:
    gates = {node.output: node for node in graph.nodes if _is_function(node, "identity")}
    return _pruned(graph, (part for node in graph.nodes for part in _gated(node, gates)))


def _gated(node: Node, gates: dict[Value, Node]) -> list[Node]:
    """x * sigmoid(x) is silu, and x * hardsigmoid(x), however it is scaled, a multiple of hardswish."""
    for x, other in itertools.permutations(node.inputs.values()) if _is_function(node, "mul") else ():
        if other in gates and gates[other].inputs["a"] is x and (known := _gate_kind(gates[other])):
            (scale, shift), (activation, factor) = _scale_and_shift(node), known
            first = Node(node.name, node.op, {"a": x}, node.output, {"function": "identity", "activation": activation})
            if _near(scale * factor, 1) and shift == 0 and node.params.get("activation") is None:
                return [first]
            between = replace(node.output, name="")
            params = {**node.params, "function": "identity", "scale": scale * factor}
            return [replace(first, output=between), replace(node, inputs={"a": between}, params=params)]
    return [node]


def _gate_kind(gate: Node) -> tuple[str, float] | None:
    activation, (scale, shift) = parse_activation(gate.params.get("activation")), _scale_and_shift(gate)
    if activation is None:
        return None
    if activation.kind == "sigmoid" and (scale, shift) == (1, 0):
        return "silu", 1.0
    if activation.low == 0 and activation.high and _near(shift, 3 * scale) and _near(activation.high, 6 * scale):
        return "hardswish", activation.high
    return None


def _is_function(node: Node, function: str) -> bool:
    return node.op == "elementwise" and node.params["function"] == function


def _scale_and_shift(node: Node) -> tuple[float, float]:
    return node.params.get("scale", 1.0), node.params.get("shift", 0.0)


def _near(value: float, wanted: float) -> bool:
    """Models hold 1/6 as a float32."""
    return math.isclose(value, wanted, rel_tol=2e-7)
