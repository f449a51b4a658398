"""Folds constant scales and shifts into the weights before them, and zero padding into the convolution after it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import F32, DType, HostArray
from kernwright.core.expression import CONSTANT, LOAD, Expr, load, loads_of
from kernwright.graph.computes import compute_node, pulled_back
from kernwright.graph.ir import Call, Compute, Graph, Node, Tensor, Value

#: Scaled weights are rounded anew, each by its own error. Where a bias this large cancels their sum, that shows.
_LARGEST_SCALED_BIAS = 128


class _Affine(NamedTuple):
    """`x * scale + shift`, by NumPy's broadcasting."""

    scale: HostArray
    shift: HostArray


class _Weights(NamedTuple):
    """The names of a product's constants, and the axis of the output's channels in the weights and in the output."""

    weights: str
    bias: str
    weights_axis: int
    output_axis: int


def fold(graph: Graph, dtype: DType | None) -> Graph:
    """`dtype` is what the weights will be stored as, where it is not their own type."""
    sole, calls, nodes = graph.sole_readers(), dict[Tensor, Call](), list[Node]()
    writers = graph.writers()
    for node in graph.nodes:
        earlier = next((calls[tensor] for tensor in node.reads if tensor in calls), None)
        if earlier and isinstance(node, Call) and node.op.name == "conv2d" and earlier.op.name == "pad":
            node = _padded(node, earlier) or node
        elif _has_company(node, writers, sole):
            node = _spelled_out(node) or node
        if earlier and earlier.writes[0] in sole and isinstance(node, Compute):
            node = _folded(earlier, node, dtype) or node
        if isinstance(node, Call):
            calls[node.writes[0]] = node
        nodes.append(node)
    return graph.with_nodes(nodes)


def _has_company(node: Node, writers: Mapping[Tensor, Node], sole: Mapping[Tensor, Node]) -> bool:
    """Whether it could share a kernel with the node before it, or with one after it that reads another tensor."""
    before = next((writers.get(tensor) for tensor in node.reads if tensor in sole and tensor.data is None), None)
    after = sole.get(node.writes[0])
    if isinstance(before, Compute) or (isinstance(before, Call) and before.op.takes_epilogue):
        return True
    return isinstance(after, Compute) and sum(tensor.data is None for tensor in after.reads) > 1


def _padded(conv: Call, pad: Call) -> Call | None:
    before, after, x = pad.params["before"], pad.params["after"], conv.inputs["x"]
    zeros = pad.params["mode"] == "constant" and pad.params["value"] == 0
    if not zeros or x != pad.outputs[0] or any((*before[:2], *after[:2])):
        return None
    more = (before[2], after[2], before[3], after[3])
    padding = tuple(own + other for own, other in zip(conv.params["padding"], more, strict=True))
    return replace(conv, inputs={**conv.inputs, "x": pad.inputs["x"]}, params={**conv.params, "padding": padding})


def _spelled_out(node: Node) -> Compute | None:
    """A batch norm as an expression, which can be folded, or failing that become an epilogue."""
    if not isinstance(node, Call) or node.op.name != "batch_norm":
        return None
    known = {name: value.data.astype(np.float64) for name, value in node.inputs.items() if value.is_constant}
    if known.keys() != {"mean", "var", "gamma", "beta"}:
        return None
    with np.errstate(all="ignore"):
        known["scale"] = known["gamma"] / np.sqrt(known["var"] + node.params["epsilon"])
        arrays = {name: known[name].astype(F32)[:, None, None] for name in ("mean", "scale", "beta")}
    inputs = {name: Value.constant(node.name, own).expanded(node.outputs[0].shape) for name, own in arrays.items()}
    result = (load("x") - load("mean")) * load("scale") + load("beta")
    return compute_node(node.names, {**inputs, "x": node.inputs["x"]}, {node.outputs[0]: result})


def _weights_of(call: Call) -> _Weights | None:
    names = {
        "conv2d": _Weights("weights", "bias", 0, 1),
        "batch_norm": _Weights("gamma", "beta", 0, 1),
        "gemm": _Weights("b", "c", -2 if call.params.get("trans_b") else -1, -1),
    }.get(call.op.name)
    constant = names and all(call.inputs[name].is_constant for name in names[:2] if name in call.inputs)
    return names if constant else None


def _folded(call: Call, later: Compute, dtype: DType | None) -> Call | None:
    names, found = _weights_of(call), pulled_back(later, call.outputs[0])
    if names is None or found is None or later.outputs[0].dtype != call.outputs[0].dtype:
        return None
    own, moved = found
    others = {name: value.collapsed() for name, value in moved.inputs.items() if name != own}
    channels = call.outputs[0].shape[names.output_axis]
    if not all(value.is_constant and value.map.size == value.shape[names.output_axis] for value in others.values()):
        return None
    with np.errstate(all="ignore"):
        affine = _affine(later.results[0], {name: value.data.reshape(-1) for name, value in others.items()})
        constants = affine and _scaled(call, names, _Affine(*(np.broadcast_to(own, channels) for own in affine)), dtype)
    if not constants:
        return None
    params = {**call.params, "beta": 1.0} if "beta" in call.params else call.params
    inputs = {**call.inputs, **constants}
    return replace(call, names=(*call.names, *later.names), inputs=inputs, outputs=moved.outputs, params=params)


def _affine(node: Expr, constants: Mapping[str, HostArray]) -> _Affine | None:
    """An expression as a scale and a shift of its one operand that is no constant."""
    one, zero = np.ones(1), np.zeros(1)
    if node.function == LOAD and node.value not in constants:
        return _Affine(one, zero)
    if node.function in (LOAD, CONSTANT):
        return _Affine(zero, one * (constants[node.value] if node.function == LOAD else node.value))
    if node.function not in ("add", "sub", "mul", "div") or node.dtype != F32:
        return None
    a, b = (_affine(operand, constants) for operand in node.operands)
    a_is_constant, b_is_constant = (loads_of([operand]).keys() <= constants.keys() for operand in node.operands)
    if a is None or b is None:
        return None
    if node.function in ("add", "sub"):
        sign = 1 if node.function == "add" else -1
        return _Affine(a.scale + sign * b.scale, a.shift + sign * b.shift)
    if b_is_constant:
        factor = b.shift if node.function == "mul" else 1 / b.shift
        return _Affine(a.scale * factor, a.shift * factor)
    return _Affine(b.scale * a.shift, b.shift * a.shift) if a_is_constant and node.function == "mul" else None


def _scaled(call: Call, names: _Weights, affine: _Affine, dtype: DType | None) -> dict[str, Value] | None:
    """The product's new constants, or None where they would lose precision."""
    weights, old_bias = call.inputs[names.weights], call.inputs.get(names.bias)
    bias = (old_bias.data * np.float64(call.params.get("beta", 1)) if old_bias else 0) * affine.scale + affine.shift
    constants = {names.bias: Value.constant(f"the bias of {call.name}", bias, F32)}
    if not np.isfinite(constants[names.bias].data).all():
        return None
    if (affine.scale == 1).all():
        return constants
    by_channel = np.moveaxis(weights.data, names.weights_axis, -1)
    largest = np.abs(by_channel).max(tuple(range(by_channel.ndim - 1)), initial=0).astype(np.float64)
    scaled = largest * np.abs(affine.scale)
    limits = np.finfo(min(weights.dtype, dtype or weights.dtype, key=lambda own: own.itemsize))
    # A channel's typical weight is several times smaller than its largest.
    turns_subnormal = (scaled > 0) & (scaled < np.minimum(largest, 8 * float(limits.tiny)))
    if turns_subnormal.any() or not (scaled <= limits.max).all() or (np.abs(bias) > _LARGEST_SCALED_BIAS).any():
        return None
    data = np.moveaxis(by_channel * affine.scale, -1, names.weights_axis)
    return {**constants, names.weights: Value.constant(weights.tensor.name, data, weights.dtype)}
