"""A whole network on tinygrad's OpenCL back end, on a CPU. It tunes its kernels only if BEAM is set."""

import os
from pathlib import Path
from typing import Any

from kernwright.backends.device import Device
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import HostArray


def contenders(path: Path, dtype: str, x: HostArray, device: Device) -> dict[str, Contender]:
    if device.info.kind != "cpu" or dtype != "f32":
        return {}
    os.environ["DEV"] = "CL"  # It is read on import.
    import tinygrad
    from tinygrad.nn.onnx import OnnxRunner

    runner, image = OnnxRunner(path), tinygrad.Tensor(x).realize()
    [name] = runner.graph_inputs

    def forward(image: Any) -> Any:
        return next(iter(runner({name: image}).values())).realize()

    replayed = tinygrad.TinyJit(forward)
    # The first call compiles, and the second is recorded.
    for _ in range(2):
        replayed(image)
    label = "tinygrad tuned" if int(os.environ.get("BEAM", "0")) else "tinygrad untuned"
    return {
        label: Contender(lambda: replayed(image), tinygrad.Device["CL"].synchronize, lambda: replayed(image).numpy())
    }
