"""Finds attention in a graph: a product whose left operand is the softmax of another product, scaled and masked.

Exporters spell it in many ways. So all that lies between the two products is first made one expression, in which
reshapes no longer show, and the match is made on that.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import F32
from kernwright.core.expression import (
    CONSTANT,
    SELECT,
    Expr,
    apply,
    constant,
    evaluate,
    load,
    loads_of,
    nodes_of,
    reduces,
    rewritten,
    select,
)
from kernwright.graph.computes import compute_node, copy_node, inlined
from kernwright.graph.index_map import IndexMap, certain
from kernwright.graph.ir import Call, Compute, Graph, Node, Tensor, Value
from kernwright.operators import REGISTRY
from kernwright.operators.common.formulas import softmax

_MOST_NODES_BETWEEN = 16
#: A score at or below the first has no weight beside an ordinary one. Adding one to the second changes nothing.
_NO_WEIGHT, _ABSORBING = -1e4, -1e30
#: Stands for a fill such as -1e9, which replaces a score but would not absorb it if it were added.
_SOFT_FILL = constant(2 * _ABSORBING)

Writers = Mapping[Tensor, Node]


class _Scores(NamedTuple):
    """product * scale + mask"""

    scale: float = 1.0
    mask: Expr | None = None


def find_attention(graph: Graph) -> Graph:
    writers = graph.writers()
    return graph.with_nodes(new for node in graph.nodes for new in _as_attention(node, writers) or [node])


def _is_product(node: Node | None) -> bool:
    if not isinstance(node, Call) or node.op.name != "gemm":
        return False
    return "c" not in node.inputs and not any(map(node.params.get, ("trans_a", "trans_b")))


def _as_attention(second: Node, writers: Writers) -> list[Node] | None:
    if isinstance(second, Call) and second.op is REGISTRY["attention"]:
        k, v = _grouped(second.inputs["k"], second.inputs["v"])
        return [replace(second, inputs={**second.inputs, "k": k, "v": v})]
    if not isinstance(second, Call) or not _is_product(second) or not second.inputs["a"].map.size:
        return None
    batch, weights = second.outputs[0].shape[:-2], second.inputs["a"]
    between = _between(weights, writers) if weights.shape[:-2] == batch else None
    logits = between and _softmax_operand(between, weights.shape[-1])
    if not between or not logits or second.params.get("alpha", 1) != 1:
        return None
    for name, value in between.inputs.items():
        first = writers.get(value.tensor)
        if not isinstance(first, Call) or not _is_product(first) or not value.map.is_dense:
            continue
        if first.outputs[0].shape[-2:] != weights.shape[-2:] or value.tensor.size != weights.map.size:
            continue
        if scores := _as_scores(logits, load(name)):
            return _attention_nodes(first, between, scores, second, writers)
    return None


def _between(weights: Value, writers: Writers) -> Compute | None:
    """One node that computes the weights from the results of products."""
    size = weights.map.size

    def leads_to_product(tensor: Tensor, depth: int) -> bool:
        node = writers.get(tensor)
        if not isinstance(node, Compute) or node.size != size or not depth:
            return _is_product(node) and tensor.size == size
        return any(leads_to_product(own, depth - 1) for own in node.reads)

    node: Compute | None = copy_node("", weights, Value.new("", weights.shape, weights.dtype))
    for _ in range(_MOST_NODES_BETWEEN):
        earlier = (writers[own] for own in (node.reads if node else ()) if leads_to_product(own, 8))
        producer = next((own for own in earlier if isinstance(own, Compute)), None)
        if not node or not producer:
            return node
        node = inlined(node, producer)
    return None


def _softmax_operand(node: Compute, keys: int) -> Expr | None:
    """Looks through rounding to f16, and through zeros put in the place of NaN, which attention gives by itself."""
    [result] = rewritten(node.results, lambda own: own.operands[0] if own.function == "round_to_half" else None)
    if result.function == SELECT and result is select(apply("isnan", result.operands[2]), 0, result.operands[2]):
        result = result.operands[2]
    along_keys = node.axes and math.prod(node.shape[node.axes[0] :]) == keys
    if not along_keys or math.prod(node.shape[axis] for axis in node.axes) != keys:
        return None
    for logits in (own.operands[0] for own in nodes_of([result]) if own.function == "reduce_max"):
        powers = apply("exp", logits - apply("reduce_max", logits))
        if result in (softmax(logits), powers / apply("reduce_sum", powers)) and not reduces([logits]):
            return logits
    return None


def _as_scores(node: Expr, product: Expr) -> _Scores | None:
    if node is product:
        return _Scores()
    positions = [at for at, operand in enumerate(node.operands) if product.value in loads_of([operand])]
    inner = _as_scores(node.operands[positions[0]], product) if len(positions) == 1 else None
    if inner is None:
        return None
    at = positions[0]
    if node.function == SELECT and at:
        return _filled(inner, node.operands[0] if at == 1 else ~node.operands[0], node.operands[3 - at])
    other = node.operands[-1 - at]
    if node.function == "add" or (node.function, at) == ("sub", 0):
        # A fill that was made lower than it is must not meet another mask.
        if inner.mask is not None and _SOFT_FILL in nodes_of([inner.mask]):
            return None
        term = other if node.function == "add" else -other
        return _Scores(inner.scale, term if inner.mask is None else inner.mask + term)
    scales = node.function == "mul" or (node.function, at) == ("div", 0)
    if scales and other.function == CONSTANT and 0 < other.value < math.inf:
        factor = other.value if node.function == "mul" else 1 / other.value
        return _Scores(inner.scale * factor, inner.mask and apply(node.function, inner.mask, other))
    return None


def _filled(inner: _Scores, keeps: Expr, fill: Expr) -> _Scores | None:
    """A masked fill as a mask to add. In a row that is masked altogether, both give every key the same weight."""
    if fill.function != CONSTANT or not fill.value <= _NO_WEIGHT:
        return None
    if fill.value > _ABSORBING:
        return _Scores(inner.scale, select(keeps, 0, _SOFT_FILL)) if inner.mask is None else None
    return _Scores(inner.scale, select(keeps, inner.mask or 0, fill))


def _attention_nodes(
    first: Call, between: Compute, scores: _Scores, second: Call, writers: Writers
) -> list[Node] | None:
    (q, q_scale), (k, k_scale) = (_unscaled(first.inputs[name], writers) for name in "ab")
    k = k.permuted([*range(len(k.shape) - 2), -1, -2])
    given = {"q": (q, first), "k": (k, first), "v": (second.inputs["b"], second)}
    full = {name: own.expanded((*call.outputs[0].shape[:-2], *own.shape[-2:])) for name, (own, call) in given.items()}
    heads = _batch_and_heads(full["q"])
    inputs = {name: seen for name, own in full.items() if (seen := own.reshaped((*heads, *own.shape[-2:])))}
    output = second.outputs[0].reshaped((*heads, *second.outputs[0].shape[-2:]))
    if len(inputs) < len(full) or not output or q.dtype != inputs["v"].dtype:
        return None
    inputs["k"], inputs["v"] = _grouped(inputs["k"], inputs["v"])
    params: dict[str, float] = {"scale": scores.scale * q_scale * k_scale * first.params.get("alpha", 1.0)}
    nodes: list[Node] = []
    if scores.mask is not None:
        mask, nodes = _mask(between, scores.mask, second.name)
        if (seen := mask.reshaped((*heads, *second.inputs["a"].shape[-2:]))) is None:
            return None
        if _is_causal(seen.collapsed((0, 1))):
            params["causal"] = True
        else:
            inputs["mask"] = seen
    names = tuple(filter(None, dict.fromkeys((*first.names, *between.names, *second.names))))
    return [*nodes, Call(names, inputs, (output,), REGISTRY["attention"], params)]


def _unscaled(value: Value, writers: Writers) -> tuple[Value, float]:
    """Looks through a product with a number."""
    node = writers.get(value.tensor)
    if not isinstance(node, Compute) or len(node.inputs) != 1 or not (scores := _as_scores(node.results[0], load("x"))):
        return value, 1.0
    points = certain(node.outputs[0].inverse).seen_through(value.map)
    source = points and node.inputs["x"].seen_through(points)
    return (source, scores.scale) if source and scores.mask is None and source.dtype == value.dtype else (value, 1.0)


def _batch_and_heads(q: Value) -> tuple[int, int]:
    """Splits the batch where its strides do, which finds the heads that an exporter has merged into it."""
    batch = IndexMap(0, q.map.axes[:-2])
    heads = batch.runs[-1][0] if len(batch.runs) > 1 else (1, *batch.shape)[-1]
    return batch.size // heads, heads


def _grouped(k: Value, v: Value) -> tuple[Value, Value]:
    """Without the repeats that give each head of a group the same keys and values."""
    repeats = {runs[-1] if runs else (1, 1) for runs in (k.map.axes[1], v.map.axes[1])}
    if len(repeats) != 1 or repeats.pop()[1]:
        return k, v

    def single(value: Value) -> Value:
        batch, heads, *rest = value.map.axes
        return Value(value.tensor, value.map._replace(axes=(batch, heads[:-1], *rest)))

    return single(k), single(v)


def _mask(between: Compute, mask: Expr, name: str) -> tuple[Value, list[Node]]:
    """The mask in the shape of the scores, and any node that makes it, which runs only over the axes it needs."""
    inputs = {own: between.inputs[own] for own in loads_of([mask])}
    if inputs and not mask.operands:
        return inputs[mask.value], []
    shape = np.broadcast_shapes((1,) * len(between.shape), *(value.collapsed().shape for value in inputs.values()))
    inputs = {own: value.collapsed().expanded(shape) for own, value in inputs.items()}
    if all(value.is_constant for value in inputs.values()):
        with np.errstate(over="ignore"):
            data = np.broadcast_to(evaluate([mask], {own: value.data for own, value in inputs.items()})[0], shape)
            return Value.constant(name, data, F32).expanded(between.shape), []
    output = Value.new("", shape, F32)
    node = compute_node([f"the mask of {name}"], inputs, {output: mask})
    assert node is not None
    return output.expanded(between.shape), [node]


def _is_causal(mask: Value) -> bool:
    if not mask.is_constant or mask.shape[:2] != (1, 1):
        return False
    data = mask.data[0, 0]
    return bool(np.where(np.tri(*data.shape, dtype=np.bool_), data == 0, data <= _ABSORBING).all())
