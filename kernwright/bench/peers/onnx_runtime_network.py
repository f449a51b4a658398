"""A whole network in onnxruntime, on a CPU."""

import os
from pathlib import Path

import onnxruntime

from kernwright.bench.timing import Contender
from kernwright.core.dtypes import HostArray
from kernwright.runtime.backend import Device


def contenders(path: Path, dtype: str, x: HostArray, device: Device) -> dict[str, Contender]:
    if device.info.kind != "cpu" or dtype != "f32":
        return {}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(device.info.compute_units, os.cpu_count() or 1)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: x}
    return {
        "onnxruntime": Contender(lambda: session.run(None, inputs), lambda: None, lambda: session.run(None, inputs)[0])
    }
