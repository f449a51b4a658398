"""The libraries that Kernwright is timed beside. Each takes part where it is installed and runs on the same device."""

import ctypes.util
import importlib
import importlib.util
import os
from collections.abc import Mapping, Sequence

from kernwright.backends.device import Device
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import HostArray
from kernwright.core.problem import Problem

# Each peer's module in this package, and the Python packages that it needs.
_PEERS = {
    "torch": ("pytorch", ("torch",)),
    "torch.compile": ("pytorch", ("torch",)),
    "onnxruntime": ("onnx_runtime", ("onnx", "onnxruntime")),
    "numpy": ("numpy_blas", ()),
    "clblast": ("clblast", ()),
}


def installed_peers() -> list[str]:
    found = [name for name, (_, needs) in _PEERS.items() if all(map(importlib.util.find_spec, needs))]
    return [name for name in found if name != "clblast" or ctypes.util.find_library("clblast")]


def contenders(
    names: Sequence[str], problem: Problem, inputs: Mapping[str, HostArray], device: Device
) -> dict[str, Contender]:
    """Those of the named peers that can compute the problem on this device."""
    # Threads that spin after their work would take the cores from whoever is timed next.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    modules = {name: importlib.import_module(f"{__name__}.{_PEERS[name][0]}") for name in names}
    offered = {name: module.contender(name, problem, inputs, device) for name, module in modules.items()}
    return {name: contender for name, contender in offered.items() if contender is not None}
