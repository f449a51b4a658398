"""Runs one small kernel on a device, and exits with 0 if the answer is right."""

import sys

import numpy as np

from kernwright.algorithms.tiling import Tiling
from kernwright.backends.device import Address, Device
from kernwright.backends.discovery import at_address
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.plan import Buffer, Plan
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.executor import Executor


def works(device: Device) -> bool:
    values = np.arange(8, dtype=np.float32)
    spec = TensorSpec(values.shape, values.dtype)
    views = {name: View.of(name, spec, "i") for name in "xy"}
    launch = Tiling("ops/probe.jinja", views, Grid({"i": spec.size}), 1).launch("probe", device.info, 1)
    y = device.to_device(np.zeros_like(values))
    Executor(device, Plan((Buffer("x", "input", spec), Buffer("y", "output", spec)), (launch,))).run(
        (device.to_device(values), y)
    )
    return bool(np.array_equal(y.get(), 2 * values))


if __name__ == "__main__":
    sys.exit(None if works(at_address(Address.from_json(sys.argv[1]))) else "it gave a wrong answer")
