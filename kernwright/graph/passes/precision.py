"""Runs a graph in another floating-point type. Its inputs and outputs keep their own."""

from dataclasses import replace

import numpy as np

from kernwright.core.dtypes import F32, FLOATS, DType, short_name
from kernwright.core.errors import InvalidArgumentError
from kernwright.graph.ir import Graph, Node, Value

#: Kernels take these in f32 whatever the type of the rest. They are small, and a variance may not fit in f16.
_KEPT_WIDE = {"conv2d": ("bias",), "gemm": ("c",), "batch_norm": ("mean", "var", "gamma", "beta")}


def converted(graph: Graph, dtype: DType) -> Graph:
    nodes: list[Node] = []
    twins: dict[Value, Value] = {}

    def cast(value: Value, wanted: DType) -> Value:
        if value.dtype == wanted or value.dtype not in FLOATS:
            return value
        if value.data is not None:
            return _constant(value, wanted)
        twin = replace(value, dtype=wanted)
        nodes.append(Node(value.name, "cast", {"x": value}, twin, {"dtype": wanted.name}))
        return twin

    def twin_of(value: Value) -> Value:
        if value not in twins:
            twins[value] = cast(value, dtype)
        return twins[value]

    for node in graph.nodes:
        wide = _KEPT_WIDE.get(node.op, ())
        inputs = {
            name: cast(value, F32) if name in wide and value.data is not None else twin_of(value)
            for name, value in node.inputs.items()
        }
        output = twins[node.output] = replace(node.output, dtype=dtype) if node.output.dtype in FLOATS else node.output
        if node.op == "cast":
            nodes.append(Node(node.name, "reshape", inputs, output))
        else:
            nodes.append(replace(node, inputs=inputs, output=output))
    computed = {node.output for node in graph.nodes}
    outputs = {
        name: cast(twins[value], value.dtype) if value in computed else value for name, value in graph.outputs.items()
    }
    return Graph(graph.inputs, outputs, tuple(nodes))


def _constant(value: Value, dtype: DType) -> Value:
    assert value.data is not None
    try:
        with np.errstate(over="raise"):
            return replace(value, dtype=dtype, data=value.data.astype(dtype))
    except FloatingPointError:
        raise InvalidArgumentError(
            f"the constant {value.name!r} has values beyond the range of {short_name(dtype)}; run this model in f32"
        ) from None
