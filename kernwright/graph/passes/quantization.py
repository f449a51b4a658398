"""Keeps a quantized network's tensors in 8 bits, and its scales out of its kernels' text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kernwright.core.dtypes import QUANTIZED
from kernwright.core.expression import Expr, apply, constant, load, nodes_of, rewritten
from kernwright.core.saturation import Saturation
from kernwright.graph.ir import Call, Compute, Graph, Node, Tensor, Value
from kernwright.graph.passes.fusion import MOST_TENSORS


def is_quantized(node: Node) -> bool:
    """Whether it multiplies 8-bit tensors, or rounds to the steps of a scale."""
    if isinstance(node, Compute):
        return any(map(Saturation.of, nodes_of(node.results)))
    if not isinstance(node, Call) or next(iter(node.inputs.values())).dtype not in QUANTIZED:
        return False
    return node.op.is_product or any(map(Saturation.of, nodes_of([node.epilogue])))


def with_own_dequantizations(graph: Graph) -> Graph:
    """Each expression dequantizes for itself what it reads, so that no float is stored only to be shared."""
    shared = {node.writes[0]: node for node in graph.nodes if isinstance(node, Compute) and _dequantizes(node)}
    sole = graph.sole_readers()

    def with_copies(node: Node) -> Iterator[Node]:
        read = (
            tensor for tensor in node.reads if tensor in shared and tensor not in sole and isinstance(node, Compute)
        )
        copies: dict[Tensor, Tensor] = {tensor: replace(tensor) for tensor in read}
        for old, new in copies.items():
            yield replace(shared[old], outputs=(Value(new, shared[old].outputs[0].map),))
        inputs = {name: Value(copies.get(own.tensor, own.tensor), own.map) for name, own in node.inputs.items()}
        yield replace(node, inputs=inputs) if copies else node

    return graph.with_nodes(own for node in graph.nodes for own in with_copies(node))


def _dequantizes(node: Compute) -> bool:
    types = [value.dtype for value in node.inputs.values()]
    return (
        len(types) == 1 and types[0] in QUANTIZED and node.outputs[0].dtype.kind == "f" and bool(_marked(node.results))
    )


def with_parameters(graph: Graph) -> Graph:
    """The marked numbers become tensors, so that layers of one shape share a kernel and a tuning record.

    It runs after fusion, whose limits they then do not count towards. Those that find no binding stay numbers.
    """
    return replace(graph, nodes=tuple(map(_with_parameters, graph.nodes)))


def _marked(results: Sequence[Expr]) -> list[Expr]:
    return [node for node in nodes_of(results) if node.function == "parameter"]


def _by_reciprocal(node: Expr) -> Expr | None:
    """An exact quotient takes ten steps. In an epilogue it would only add its last bit to a value that is rounded."""
    if node.function != "exact_div" or node.operands[1].function != "parameter":
        return None
    reciprocal = 1 / node.operands[1].operands[0].value
    return node.operands[0] * apply("parameter", constant(np.float32(reciprocal))) if reciprocal < 1e38 else None


def _with_parameters(node: Node) -> Node:
    results = list(node.results) if isinstance(node, Compute) else []
    if isinstance(node, Call):
        results = rewritten([node.epilogue], _by_reciprocal) if node.op.is_product else [node.epilogue]
    if not (marked := _marked(results)):
        return node
    room = max(MOST_TENSORS - len(node.inputs) - len(node.outputs), 0)
    names = {own: f"number{position}" for position, own in enumerate(marked[:room])}
    numbers = {name: Value.constant(node.name, own.operands[0].value, own.dtype) for own, name in names.items()}
    inputs = {**node.inputs, **{name: own.expanded(node.outputs[0].shape) for name, own in numbers.items()}}
    results = rewritten(results, lambda own: load(names[own], own.dtype) if own in names else None)
    if isinstance(node, Call):
        return replace(node, inputs=inputs, epilogue=results[0])
    assert isinstance(node, Compute)
    return replace(node, inputs=inputs, results=tuple(results))
