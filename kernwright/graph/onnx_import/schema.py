"""ONNX's protobuf classes, without the rest of its package.

Importing `onnx` registers a dozen number types with NumPy, which takes longer than all else in loading a tuned model.
So the package itself is imported only for what is rare: local functions, and tensors in unusual forms.
"""

import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kernwright.core.errors import KernwrightError


@cache
def schema() -> Any:
    package = find_spec("onnx")
    if package is None or package.origin is None:
        raise KernwrightError("reading a model needs the onnx package: pip install 'kernwright[onnx]'")
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py"))))
