"""A whole network in onnxruntime, on a CPU."""

from pathlib import Path

from kernwright.backends.device import Device
from kernwright.bench.peers.onnx_runtime import cpu_session
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import HostArray


def contenders(path: Path, dtype: str, x: HostArray, device: Device) -> dict[str, Contender]:
    if device.info.kind != "cpu" or dtype == "f16":
        return {}
    session = cpu_session(path.read_bytes(), device)
    inputs = {session.get_inputs()[0].name: x}
    return {
        "onnxruntime": Contender(lambda: session.run(None, inputs), lambda: None, lambda: session.run(None, inputs)[0])
    }
