"""A whole network in PyTorch: eager in both layouts, and compiled with freezing. On a GPU each is a CUDA graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernwright.backends.device import Device
from kernwright.bench.peers.pytorch_module import OnnxModule
from kernwright.bench.timing import Contender
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray

_TYPES = {"f32": torch.float32, "f16": torch.float16}


def contenders(path: Path, dtype: str, x: HostArray, device: Device) -> dict[str, Contender]:
    """Its input is already in its own type and layout."""
    if dtype == "int8" or (where := _place(device.info)) is None:
        return {}
    formats = {"torch NCHW": torch.contiguous_format, "torch NHWC": torch.channels_last}
    eager = formats if x.ndim == 4 else {"torch": torch.contiguous_format}
    forwards = {name: _forward(path, x, where, dtype, order) for name, order in eager.items()}
    forwards["torch compiled"] = _forward(path, x, where, dtype, torch.channels_last, compiled=True)
    return {name: (_eager if where == "cpu" else _replayed)(forward) for name, forward in forwards.items()}


def compile_into_cache(path: Path, dtype: str, x: HostArray, device: DeviceInfo) -> None:
    if where := _place(device):
        _forward(path, x, where, dtype, torch.channels_last, compiled=True)()


def on_host(path: Path, x: HostArray) -> HostArray:
    return _fetched(_forward(path, x, "cpu", "f32", torch.contiguous_format)())


def _place(device: DeviceInfo) -> str | None:
    if device.kind == "cpu":
        return "cpu"
    return "cuda" if torch.cuda.is_available() and torch.cuda.get_device_name() in device.name else None


def _forward(path: Path, x: HostArray, where: str, dtype: str, order: Any, compiled: bool = False) -> Callable[[], Any]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    module = OnnxModule(path).eval().to(where, _TYPES[dtype], memory_format=order)
    given = torch.tensor(x, device=where)
    given = given.to(_TYPES[dtype], memory_format=order) if given.is_floating_point() else given
    if compiled:
        from torch._inductor import config

        config.freezing = True
        torch.compiler.reset()
        module = torch.compile(module, fullgraph=True, dynamic=False)

    def forward() -> Any:
        with torch.no_grad():
            return module(given)

    return forward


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
