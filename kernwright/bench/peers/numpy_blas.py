"""NumPy's matrix product, which is its BLAS."""

import time
from collections.abc import Mapping

import numpy as np

from kernwright.backends.device import Device
from kernwright.bench.timing import Contender
from kernwright.core.dtypes import F32, HostArray
from kernwright.core.problem import Problem

# OpenBLAS's threads spin for about a tenth of a second after their work.
_SPIN_SECONDS = 0.15


def contender(name: str, problem: Problem, inputs: Mapping[str, HostArray], device: Device) -> Contender | None:
    if device.info.kind != "cpu" or problem.op.name != "gemm" or problem.output.dtype != F32:
        return None
    out = np.empty(problem.output.shape, F32)

    def result() -> HostArray:
        return np.matmul(inputs["a"], inputs["b"], out=out)

    return Contender(result, lambda: None, result, settle=lambda: time.sleep(_SPIN_SECONDS))
