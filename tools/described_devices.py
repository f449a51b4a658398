"""Gives each layer of some ONNX models its default on some described devices, and says which have none.

Usage: python tools/described_devices.py --device FILE.json [--device ...] MODEL.onnx ...
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from kernwright.algorithms.variants import Variants
from kernwright.core.device_info import DeviceInfo
from kernwright.core.errors import KernwrightError
from kernwright.graph.network import Network
from kernwright.graph.passes.layouts import remembered
from kernwright.runtime.choice import choose


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", action="append", type=Path, required=True)
    parser.add_argument("models", nargs="+", type=Path)
    arguments = parser.parse_args()
    networks = [Network.read(path, _saved_shapes(path)) for path in arguments.models]
    failures = 0
    for device in (DeviceInfo.from_json(own) for path in arguments.device for own in json.loads(path.read_text())):
        problems = {step.problem for own in networks for step in remembered(own.schedules, device).steps}
        for problem in problems:
            try:
                choose(Variants(problem, device))
            except KernwrightError as error:
                failures += 1
                print(f"{device.key}: {problem.config_id}: {error}")
        print(f"{device.key}: {len(problems)} distinct layers")
    return f"{failures} layers have no default" if failures else None


def _saved_shapes(model):
    """Those of the inputs in a file of arrays beside the model, if there is one."""
    arrays = model.with_suffix(".npz")
    return {name: array.shape for name, array in np.load(arrays).items()} if arrays.exists() else None


if __name__ == "__main__":
    sys.exit(main())
