"""Merges products of one input with several constant matrices, such as Q, K and V, into one wider product."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.core.dtypes import F32, HostArray
from kernwright.graph.computes import copy_node
from kernwright.graph.ir import Call, Graph, Node, Value


def merge_products(graph: Graph) -> Graph:
    """It runs after fusion, and leaves products that have an epilogue: merged, they would need a kernel for that."""
    groups: defaultdict[Any, list[Call]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node, Call) and _is_linear_layer(node):
            groups[node.inputs["a"], node.params.get("trans_a", False), node.params.get("alpha", 1.0)].append(node)
    replacements: dict[Node, list[Node]] = {}
    for calls in (calls for calls in groups.values() if len(calls) > 1):
        replacements |= {call: [] for call in calls} | {calls[0]: _merged(calls)}
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replacements.get(node, [node])))


def _is_linear_layer(call: Call) -> bool:
    if call.op.name != "gemm" or call.has_epilogue:
        return False
    weights, bias = call.inputs["b"], call.inputs.get("c")
    by_column = bias is None or (bias.is_constant and bias.map.size == (1, *bias.shape)[-1])
    return weights.is_constant and len(weights.shape) == len(call.outputs[0].shape) == 2 and by_column


def _merged(calls: Sequence[Call]) -> list[Node]:
    """The product, and for each old result a copy of its columns, which will be lowered to a view."""
    first, widths = calls[0], [call.outputs[0].shape[1] for call in calls]
    matrices = [call.inputs["b"].data.T if call.params.get("trans_b") else call.inputs["b"].data for call in calls]
    inputs = {"a": first.inputs["a"], "b": Value.constant(first.inputs["b"].tensor.name, np.concatenate(matrices, 1))}
    if any("c" in call.inputs for call in calls):
        inputs["c"] = Value.constant(f"the bias of {first.name}", np.concatenate(list(map(_bias, calls))), F32)
    whole = Value.new("", (first.outputs[0].shape[0], sum(widths)), first.inputs["a"].dtype)
    names, params = tuple(name for call in calls for name in call.names), {"trans_b": False, "beta": 1.0}
    product = replace(first, names=names, inputs=inputs, outputs=(whole,), params={**first.params, **params})
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    parts = (Value(whole.tensor, whole.map.cut(1, range(*edge))) for edge in edges)
    return [product, *(copy_node(call.name, part, call.outputs[0]) for call, part in zip(calls, parts, strict=True))]


def _bias(call: Call) -> HostArray:
    given = call.inputs["c"].data.reshape(-1).astype(F32) * call.params.get("beta", 1.0) if "c" in call.inputs else 0
    return np.broadcast_to(given, call.outputs[0].shape[1])
