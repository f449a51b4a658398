"""Generates, checks and tunes neural-network kernels for OpenCL, Vulkan and OpenGL ES devices."""

import importlib
from typing import TYPE_CHECKING, Any

from kernwright.core.errors import (
    DatabaseError,
    DeviceError,
    InvalidArgumentError,
    KernwrightError,
    NotTunedError,
    TuningError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from kernwright import ops, tuner
    from kernwright.api.custom import custom_op
    from kernwright.api.describing import describe
    from kernwright.api.tuning import autotune, configs, prepare, tune
    from kernwright.backends.discovery import connect, devices, get_device
    from kernwright.core.tensor import TensorSpec
    from kernwright.graph.model import load_onnx
    from kernwright.runtime.constant import constant

__version__ = "0.2.0"

__all__ = [
    "DatabaseError",
    "DeviceError",
    "InvalidArgumentError",
    "KernwrightError",
    "NotTunedError",
    "TensorSpec",
    "TuningError",
    "UnsupportedError",
    "autotune",
    "configs",
    "connect",
    "constant",
    "custom_op",
    "describe",
    "devices",
    "get_device",
    "load_onnx",
    "ops",
    "prepare",
    "tune",
    "tuner",
]


#: Each name loads at its first use. So the command can deal with Ctrl-C before any library has been imported.
_MODULES = {
    "custom_op": "api.custom",
    "describe": "api.describing",
    **dict.fromkeys(("autotune", "configs", "prepare", "tune"), "api.tuning"),
    **dict.fromkeys(("connect", "devices", "get_device"), "backends.discovery"),
    "TensorSpec": "core.tensor",
    "load_onnx": "graph.model",
    "constant": "runtime.constant",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "tuner"):
        return importlib.import_module(f"kernwright.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"kernwright.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
