"""Constant scales and shifts, and how the layer before one takes it over."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernwright.core.dtypes import F32, DType, HostArray
from kernwright.graph.ir import Node, Value


class Affine(NamedTuple):
    """`x * scale + shift`, by NumPy's broadcasting."""

    x: Value
    scale: HostArray
    shift: HostArray


def affine_of(node: Node) -> Affine | None:
    """What a node computes before its activation, if that is a constant scale and shift."""
    with np.errstate(all="ignore"):
        affine = _of_batch_norm(node) if node.op == "batch_norm" else _of_elementwise(node)
    if affine and affine.x.shape == node.output.shape and all(np.isfinite(part).all() for part in affine[1:]):
        return affine
    return None


def folded(node: Node, affine: Affine) -> Node | None:
    """A node without an activation, changed so that its result is scaled and shifted."""
    if node.op not in _FOLDS:
        return None
    if (affine.scale == 1).all() and not affine.shift.any():
        return node
    try:
        with np.errstate(over="raise"):
            return _FOLDS[node.op](node, affine)
    except FloatingPointError:
        return None


def _of_batch_norm(node: Node) -> Affine | None:
    known = _constants(node, "mean", "var", "gamma", "beta")
    if known is None:
        return None
    scale = known.get("gamma", 1) / np.sqrt(known["var"] + node.params.get("epsilon", 1e-5))
    shift = known.get("beta", 0) - known["mean"] * scale
    return Affine(node.inputs["x"], scale[:, None, None], shift[:, None, None])


def _of_elementwise(node: Node) -> Affine | None:
    if node.op != "elementwise":
        return None
    function, a, b = node.params["function"], node.inputs["a"], node.inputs.get("b")
    one, zero = np.ones(()), np.zeros(())
    if function == "identity":
        x, parts = a, {function: (one, zero)}
    elif b is not None and b.data is not None:
        k = b.data.astype(np.float64)
        x, parts = a, {"add": (one, k), "sub": (one, -k), "mul": (k, zero), "div": (1 / k, zero)}
    elif b is not None and a.data is not None:
        k = a.data.astype(np.float64)
        x, parts = b, {"add": (one, k), "sub": (-one, k), "mul": (k, zero)}
    else:
        return None
    if function not in parts:
        return None
    (scale, shift), after = parts[function], node.params.get("scale", 1.0)
    return Affine(x, np.asarray(scale * after), np.asarray(shift * after + node.params.get("shift", 0.0)))


def _constants(node: Node, *names: str) -> dict[str, HostArray] | None:
    """Those of the named inputs that the node has, or None unless they are all constant."""
    given = {name: node.inputs[name].data for name in names if name in node.inputs}
    known = {name: data.astype(np.float64) for name, data in given.items() if data is not None}
    return known if len(known) == len(given) else None


def _along(affine: Affine, axis: int) -> tuple[HostArray, HostArray] | None:
    """One scale and one shift for each position on an axis, counted from the end, if they vary along no other."""
    parts = affine[1:]
    if any(part.size != (part.shape[axis] if part.ndim >= -axis else 1) for part in parts):
        return None
    scale, shift = (np.broadcast_to(part.reshape(-1), affine.x.shape[axis]) for part in parts)
    return scale, shift


def _with(node: Node, dtype: DType, **arrays: HostArray) -> Node:
    values = {
        name: Value(f"{name} of {node.name}", array.shape, dtype, array.astype(dtype)) for name, array in arrays.items()
    }
    return replace(node, inputs={**node.inputs, **values})


def _into_conv(node: Node, affine: Affine) -> Node | None:
    known, parts = _constants(node, "weights", "bias"), _along(affine, -3)
    if known is None or parts is None or ("residual" in node.inputs and (affine.scale != 1).any()):
        return None
    scale, shift = parts
    node = _with(node, node.output.dtype, weights=known["weights"] * scale[:, None, None, None])
    return _with(node, F32, bias=known.get("bias", 0) * scale + shift)


def _into_gemm(node: Node, affine: Affine) -> Node | None:
    known, parts = _constants(node, "b", "c"), _along(affine, -1)
    if known is None or parts is None:
        return None
    scale, shift = parts
    node = _with(node, node.output.dtype, b=known["b"] * (scale[:, None] if node.params.get("trans_b") else scale))
    beta = node.params.get("beta", 1.0)
    node = _with(node, F32, c=(beta * known.get("c", 0) if beta else 0) * scale + shift)
    return replace(node, params={**node.params, "beta": 1.0})


def _into_batch_norm(node: Node, affine: Affine) -> Node | None:
    known, parts = _constants(node, "gamma", "beta"), _along(affine, -3)
    if known is None or parts is None:
        return None
    scale, shift = parts
    return _with(node, F32, gamma=known.get("gamma", 1) * scale, beta=known.get("beta", 0) * scale + shift)


def _into_elementwise(node: Node, affine: Affine) -> Node | None:
    if affine.scale.size != 1 or affine.shift.size != 1:
        return None
    scale = node.params.get("scale", 1.0) * affine.scale.item()
    shift = node.params.get("shift", 0.0) * affine.scale.item() + affine.shift.item()
    if max(abs(scale), abs(shift)) > float(np.finfo(F32).max):
        return None
    return replace(node, params={**node.params, "scale": scale, "shift": shift})


_FOLDS = {"conv2d": _into_conv, "gemm": _into_gemm, "batch_norm": _into_batch_norm, "elementwise": _into_elementwise}
