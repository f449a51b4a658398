"""Times the first load of f32 MobileNetV2, up to its first answer, with every cache empty, the driver's too.

Usage: python tools/first_load.py [DEVICE]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kernwright.bench.architectures import build

LOAD = """
import sys, time
import numpy, kernwright

began = time.perf_counter()
device = kernwright.get_device(*sys.argv[1:])
opened = time.perf_counter()
model = kernwright.load_onnx("model.onnx", device=device)
model.run({name: numpy.ones(spec.shape, "f4") for name, spec in model.inputs.items()})
print(f"{device.name}: {opened - began:.1f} s to open it, and {time.perf_counter() - opened:.1f} s to load and run")
"""
CACHES = ("KERNWRIGHT_HOME", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "POCL_CACHE_DIR")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(build("mobilenet_v2").SerializeToString())
        environment = os.environ | {name: str(Path(folder, name)) for name in CACHES}
        subprocess.run([sys.executable, "-c", LOAD, *sys.argv[1:]], cwd=folder, env=environment, check=True)
