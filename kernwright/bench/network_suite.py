"""Whole networks, each tuned, checked and then timed beside the frameworks that run on the same device."""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kernwright.backends.device import Device
from kernwright.bench.quantized import int8_network
from kernwright.bench.results import Case
from kernwright.bench.timing import Contender, time_interleaved
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import KernwrightError, TuningError
from kernwright.core.tensor import TensorSpec
from kernwright.graph.checking import error_of, reference, tolerance_of
from kernwright.graph.model import Model, load_onnx
from kernwright.graph.onnx_import import read_onnx
from kernwright.runtime.shared_weights import each_call

NAME = "networks"
#: Each peer's module among the peers.
_PEERS = {"torch": "pytorch_network", "onnxruntime": "onnx_runtime_network", "tinygrad": "tinygrad_network"}
# A peer only has to show that it computes the same function.
_PEER_SLACK = 5


class NetworkCase(NamedTuple):
    architecture: str
    #: "f32", "f16", or "int8" for the network as onnxruntime quantizes it.
    dtype: str
    batch: int
    #: The side of an image, or the number of tokens.
    size: int = 224

    @property
    def config_id(self) -> str:
        return f"{self.architecture}_{self.dtype}_batch{self.batch}"


def cases(on_cpu: bool) -> list[NetworkCase]:
    if on_cpu:
        return [
            NetworkCase("mobilenet_v2", "f32", 1),
            NetworkCase("mobilenet_v2", "int8", 1),
            NetworkCase("resnet18", "f32", 1),
            NetworkCase("resnet18", "int8", 1),
            NetworkCase("minilm_l6", "f32", 1, 128),
        ]
    return [
        NetworkCase("mobilenet_v2", "f32", 64),
        NetworkCase("mobilenet_v2", "f32", 1),
        NetworkCase("resnet18", "f32", 64),
        NetworkCase("mobilenet_v2", "f16", 64),
        NetworkCase("mobilenet_v2", "f16", 1),
        NetworkCase("efficientnet_b0", "f16", 32),
        NetworkCase("resnet50", "f16", 32),
        NetworkCase("resnet18", "f16", 64),
        NetworkCase("convnext_t", "f16", 32),
        NetworkCase("vit_b16", "f16", 32),
        NetworkCase("bert_base", "f16", 1, 128),
        NetworkCase("mobilenet_v2", "int8", 64),
        NetworkCase("resnet50", "f16", 64),
        NetworkCase("resnet50", "int8", 64),
    ]


def installed_peers() -> list[str]:
    return [name for name in _PEERS if find_spec(name)]


def compile_peers(waiting: Sequence[NetworkCase], device: Device, peers: Sequence[str]) -> None:
    """torch.compile takes about a minute for a network, so all are compiled side by side, into its cache."""
    waiting = [case for case in waiting if case.dtype != "int8"]
    if "torch" in peers and len(waiting) > 1:
        with ProcessPoolExecutor(min(len(waiting), os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_compile_in_torch, waiting, [device.info] * len(waiting)))


def _compile_in_torch(case: NetworkCase, device: DeviceInfo) -> None:
    from kernwright.bench.peers.pytorch_network import compile_into_cache

    with _model_file(case) as path:
        [tensor] = read_onnx(path).inputs
        compile_into_cache(path, case.dtype, _sample(TensorSpec(tensor.shape, tensor.dtype)), device)


def _sample(spec: TensorSpec) -> HostArray:
    rng = np.random.default_rng(0)
    return rng.standard_normal(spec.shape, np.float32) if spec.dtype.kind == "f" else rng.integers(0, 1000, spec.shape)


def measure(case: NetworkCase, device: Device, seconds: float, more: bool, peers: Sequence[str]) -> Case:
    """Tunes for this long first, unless every layer is tuned and no `more` is wanted.

    No peer runs an int8 network on a GPU, so there it stands beside our own f16.
    """
    model, contenders = _checked_contenders(case, device, seconds, more, peers)
    if case.dtype == "int8" and device.info.kind != "cpu":
        contenders["our f16"] = _checked_contenders(case._replace(dtype="f16"), device, seconds, more, ())[1]["tuned"]
    layers = model._loaded.program.layers
    problems = [layer.step.problem for layer in layers]
    return Case(
        case.config_id,
        sum(problem.op.bytes_moved(problem) for problem in problems),
        sum(problem.op.flops(problem) for problem in problems),
        {"layout": model.layout, "launches": len(each_call(model._loaded.plan))},
        _origin(model),
        time_interleaved(contenders),
    )


def _checked_contenders(
    case: NetworkCase, device: Device, seconds: float, more: bool, peers: Sequence[str]
) -> tuple[Model, dict[str, Contender]]:
    with _model_file(case) as path:
        model = load_onnx(path, dtype=None if case.dtype == "int8" else case.dtype, device=device)
        if seconds and (more or _origin(model) != "tuned"):
            model.tune(seconds)
        [(name, spec)] = model.inputs.items()
        x = _sample(spec)
        inputs = {name: device.to_device(x)}
        ours = Contender.on(device, lambda: model.run(inputs), lambda: model.run(inputs)[0].get())
        contenders, expected = {"tuned": ours, **_contenders(peers, path, case, x, device)}, _expected(path, name, x)
    for name, contender in contenders.items():
        assert contender.result is not None
        limit = tolerance_of(model) * (1 if contender is ours else _PEER_SLACK)
        if (error := error_of(contender.result(), expected)) > limit:
            raise TuningError(f"the {name} output of {case.config_id} is off by {error:.2g} of its range")
    return model, contenders


@contextmanager
def _model_file(case: NetworkCase) -> Iterator[Path]:
    if find_spec("onnx") is None:
        raise KernwrightError("this suite needs the onnx package: pip install 'kernwright[onnx]'")
    from kernwright.bench.architectures import build

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        form = case.architecture, case.batch, case.size
        path.write_bytes(int8_network(*form) if case.dtype == "int8" else build(*form).SerializeToString())
        yield path


def _origin(model: Model) -> str:
    origins = [layer.choice.origin for layer in model._loaded.program.layers]
    return "tuned" if set(origins) == {"tuned"} else f"{origins.count('tuned')} of {len(origins)} layers tuned"


def _contenders(
    names: Sequence[str], path: Path, case: NetworkCase, x: HostArray, device: Device
) -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    for name in names:
        found |= importlib.import_module(f"kernwright.bench.peers.{_PEERS[name]}").contenders(
            path, case.dtype, x, device
        )
    return found


def _expected(path: Path, name: str, x: HostArray) -> HostArray:
    if find_spec("onnxruntime") or not find_spec("torch"):
        return next(iter(reference(path, {name: x}).values()))
    from kernwright.bench.peers.pytorch_network import on_host

    return on_host(path, x)
