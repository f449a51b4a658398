"""A whole network in PyTorch, with batch norm folded, in either layout. On a GPU it is replayed as a CUDA graph."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from kernwright.backends.device import Device
from kernwright.bench.peers.pytorch import _activated
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import HostArray
from kernwright.core.tensor import TensorSpec
from kernwright.graph.ir import Graph, Node
from kernwright.graph.network import Network
from kernwright.operators import REGISTRY
from kernwright.operators.common.activations import parse_activation

_FORMATS = {"torch NCHW": torch.contiguous_format, "torch NHWC": torch.channels_last}
_TYPES = {"f32": torch.float32, "f16": torch.float16}


def contenders(path: Path, dtype: str, x: HostArray, device: Device) -> dict[str, Contender]:
    """Its input is already in its own type and layout."""
    on_cpu = device.info.kind == "cpu"
    if not on_cpu and not (torch.cuda.is_available() and torch.cuda.get_device_name() in device.name):
        return {}
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    graph, where = Network.read(path).graph, "cpu" if on_cpu else "cuda"
    forwards = {name: _forward(graph, x, where, _TYPES[dtype], order) for name, order in _FORMATS.items()}
    return {name: (_eager if on_cpu else _replayed)(forward) for name, forward in forwards.items()}


def on_host(graph: Graph, x: HostArray) -> HostArray:
    return _fetched(_forward(graph, x, "cpu", torch.float32, torch.contiguous_format)())


def _fetched(tensor: Any) -> HostArray:
    array: HostArray = tensor.float().cpu().numpy()
    return array


def _eager(forward: Callable[[], Any]) -> Contender:
    return Contender(forward, lambda: None, lambda: _fetched(forward()))


def _replayed(forward: Callable[[], Any]) -> Contender:
    # cuDNN picks its algorithms in the first runs, which cannot be captured.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, stream=stream):
        y = forward()

    def result(keeps_tensors: Any = forward) -> HostArray:
        """A graph holds only the addresses of its input and weights."""
        captured.replay()
        return _fetched(y)

    return Contender(captured.replay, torch.cuda.synchronize, result)


def _forward(graph: Graph, x: HostArray, where: str, dtype: Any, order: Any) -> Callable[[], Any]:
    def placed(array: HostArray) -> Any:
        tensor = torch.tensor(array).to(where, dtype)
        return tensor.to(memory_format=order) if tensor.ndim == 4 else tensor

    given = {
        value: placed(value.data) for node in graph.nodes for value in node.inputs.values() if value.data is not None
    }
    given[graph.inputs[0]] = placed(x)
    last_reader = {value: node for node in graph.nodes for value in node.inputs.values()}
    steps = [
        (node, functools.partial(_LAYERS[node.op], _params(node)), parse_activation(node.params.get("activation")))
        for node in graph.nodes
    ]

    def forward() -> Any:
        values = dict(given)
        with torch.inference_mode():
            for node, layer, activation in steps:
                y = _activated(layer(**{name: values[value] for name, value in node.inputs.items()}), activation)
                values[node.output] = y
                for value in {value for value in node.inputs.values() if last_reader[value] is node}:
                    del values[value]
        return y

    return forward


def _params(node: Node) -> Mapping[str, Any]:
    """In their normal form."""
    if node.op not in ("conv2d", "pool2d"):
        return {**node.params, "shape": node.output.shape}
    specs = {name: TensorSpec(value.shape, value.dtype) for name, value in node.inputs.items()}
    return REGISTRY[node.op].problem(**specs, **node.params).params


def _convolution(params: Mapping[str, Any], x: Any, weights: Any, bias: Any = None, residual: Any = None) -> Any:
    y = functional.conv2d(
        x, weights, bias, params["stride"], params["padding"][::2], params["dilation"], params["groups"]
    )
    return y if residual is None else y.add_(residual)


#: Only what the suite's networks have, as they have it. The suite checks each peer's output.
_LAYERS: dict[str, Callable[..., Any]] = {
    "conv2d": _convolution,
    "pool2d": lambda params, x: functional.max_pool2d(x, params["kernel"], params["stride"], params["padding"][::2]),
    "reduce_mean": lambda params, x: functional.adaptive_avg_pool2d(x, 1),
    "reshape": lambda params, x: x.reshape(params["shape"]),
    "gemm": lambda params, a, b, c: functional.linear(a, b if params.get("trans_b") else b.T, c),
}
