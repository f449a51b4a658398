"""A whole network in PyTorch, with batch norm folded, in either layout. On a GPU it is replayed as a CUDA graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from kernwright.backends.device import Device
from kernwright.bench.peers.pytorch import _activated
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import HostArray
from kernwright.core.epilogue import split_activation
from kernwright.graph.ir import Call, Compute, Graph, Node, Value
from kernwright.graph.onnx_import import read_onnx
from kernwright.graph.passes.folding import fold

_FORMATS = {"torch NCHW": torch.contiguous_format, "torch NHWC": torch.channels_last}
_TYPES = {"f32": torch.float32, "f16": torch.float16}


def contenders(path: Path, dtype: str, x: HostArray, device: Device) -> dict[str, Contender]:
    """Its input is already in its own type and layout."""
    on_cpu = device.info.kind == "cpu"
    if not on_cpu and not (torch.cuda.is_available() and torch.cuda.get_device_name() in device.name):
        return {}
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    graph, where = fold(read_onnx(path), None), "cpu" if on_cpu else "cuda"
    forwards = {name: _forward(graph, x, where, _TYPES[dtype], order) for name, order in _FORMATS.items()}
    return {name: (_eager if on_cpu else _replayed)(forward) for name, forward in forwards.items()}


def on_host(path: Path, x: HostArray) -> HostArray:
    return _fetched(_forward(fold(read_onnx(path), None), x, "cpu", torch.float32, torch.contiguous_format)())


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

    weights = {value: placed(value.data) for node in graph.nodes for value in node.inputs.values() if value.is_constant}
    image, last_reader = placed(x), {tensor: node for node in graph.nodes for tensor in node.reads}
    layers = [(node, _layer(node)) for node in graph.nodes]

    def forward() -> Any:
        tensors = {graph.inputs[0]: image}

        def seen(value: Value) -> Any:
            return weights[value] if value.is_constant else tensors[value.tensor].reshape(value.shape)

        with torch.inference_mode():
            for node, layer in layers:
                tensors[node.writes[0]] = layer(*map(seen, node.inputs.values()))
                for tensor in (tensor for tensor in node.reads if last_reader[tensor] is node):
                    tensors.pop(tensor, None)
        return seen(*graph.outputs.values())

    return forward


def _layer(node: Node) -> Callable[..., Any]:
    """Only what the suite's networks have, as they have it. The suite checks each peer's output."""
    if isinstance(node, Compute):
        if node.axes:
            return lambda x: functional.adaptive_avg_pool2d(x, 1)
        activation = split_activation(node.results[0])[1]
        return lambda x, *others: _activated(x.add_(*others) if others else x, activation)
    assert isinstance(node, Call)
    params = node.op.problem(**{name: value.spec for name, value in node.inputs.items()}, **node.params).params
    if node.op.name == "gemm":
        return lambda a, b, c: functional.linear(a, b if node.params.get("trans_b") else b.T, c)
    if node.op.name == "pool2d":
        return lambda x: functional.max_pool2d(x, params["kernel"], params["stride"], params["padding"][::2])
    window = params["stride"], params["padding"][::2], params["dilation"], params["groups"]
    return lambda x, weights, bias=None: functional.conv2d(x, weights, bias, *window)
