"""Generates, checks and tunes neural-network kernels for OpenCL, Vulkan and OpenGL ES devices."""

from typing import TYPE_CHECKING, Any

from kernwright import ops, tuner
from kernwright.api.custom import custom_op
from kernwright.api.describing import describe
from kernwright.api.tuning import autotune, configs, prepare, tune
from kernwright.backends.discovery import connect, devices, get_device
from kernwright.core.errors import (
    DatabaseError,
    DeviceError,
    InvalidArgumentError,
    KernwrightError,
    NotTunedError,
    TuningError,
    UnsupportedError,
)
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.constant import constant

if TYPE_CHECKING:
    from kernwright.graph.model import load_onnx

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


def __getattr__(name: str) -> Any:
    """The code for networks loads only when it is asked for."""
    if name != "load_onnx":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kernwright.graph.model import load_onnx

    return load_onnx
