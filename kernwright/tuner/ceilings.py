"""The most that a device was seen to do: what a kernel's speed is held against."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.tiling import Tiling
from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device, DeviceArray
from kernwright.codegen.access import Lanes
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.plan import Buffer, Plan
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.copy import Copy
from kernwright.runtime.executor import Executor

#: The sizes of copy to try, in MiB read and written, and the time in seconds from which one is large enough.
_CPU_COPIES, _GPU_COPIES = ((64, 256), 5e-3), ((64, 256, 1024), 5e-4)
_BLOCK_VALUES = 1 << 20
_SECONDS, _FEWEST_SAMPLES, _MOST_SAMPLES = 0.15, 2, 15
_SAMPLE_SECONDS, _LONGEST_BATCH = 5e-3, 20


class Ceilings(NamedTuple):
    #: Bytes read and written in a second.
    bandwidth: float
    #: f32 operations in a second, a multiply-add counting as two.
    flops: float


def measure_ceilings(device: Device) -> Ceilings:
    """Takes a few seconds."""
    return Ceilings(_bandwidth(device), measure_flops(device))


def _bandwidth(device: Device) -> float:
    """Grows the copy only while it is so quick that caches or the launch may decide its time.

    So a phone lends it 64 MiB, and only a GPU with the memory of a server is asked for 1 GiB.
    """
    sizes, long_enough = _CPU_COPIES if device.info.kind == "cpu" else _GPU_COPIES
    for size in sorted({min(mebibytes << 20, device.info.max_buffer) for mebibytes in sizes}):
        moved, seconds = _timed_copy(device, size)
        if seconds >= long_enough:
            break
    return moved / seconds


def _timed_copy(device: Device, nbytes: int) -> tuple[int, float]:
    copy, moved = fastest_copy(device, nbytes)
    return moved, _best_seconds(device, copy)


def fastest_copy(device: Device, nbytes: int) -> tuple[Callable[[], None], int]:
    """The best of some plain copy kernels that read and write this much in all, and the bytes that it does move."""
    row = 1024 if nbytes >= 1 << 20 else 16
    spec = TensorSpec((max(1, round(nbytes / 8 / row)), row), np.float32)
    arrays = (_random_on(device, spec), device.allocate(spec))
    runs = [_runner(device, plan, arrays) for plan in _copy_plans(Variants(Copy().problem(spec), device.info))]
    return min(runs, key=lambda run: _best_seconds(device, run)), 2 * spec.nbytes


def _random_on(device: Device, spec: TensorSpec) -> DeviceArray:
    """Repeats one random block, so that the host needs no second array of the whole size."""
    array, values = device.allocate(spec), min(spec.size, _BLOCK_VALUES)
    block = device.to_device(random_array(TensorSpec(values, spec.dtype), np.random.default_rng(0)))
    for start in range(0, spec.size, values):
        part = TensorSpec(min(values, spec.size - start), spec.dtype)
        device.copy(device.view(array, part, start * spec.itemsize), device.view(block, part, 0))
    return array


def _copy_plans(variants: Variants) -> Iterator[Plan]:
    if knobs.lockstep(variants.device):
        wishes = [
            {"vector_width": 4, "run": 4, "repeat": repeat, "local_size": size}
            for repeat in (1, 2, 4)
            for size in (128, 256)
        ]
    else:
        wishes = [{"vector_width": 16, "run": run, "repeat": 1, "local_size": 64} for run in (16, 64)]
    configs = (variants.nearest({**variants.default, **wish}) for wish in wishes)
    return map(variants.plan, filter(None, configs))


def measure_flops(device: Device) -> float:
    """Independent chains of multiply-adds, enough of them to hide each one's latency."""
    info = device.info
    width, chains, steps = 1 if knobs.lockstep(info) else info.native_vector_width, 12, 8 * 512
    items = knobs.enough_items(info) * (32 if info.kind != "cpu" else 16 if width > 1 else 1)
    spec = TensorSpec(items * width, np.float32)
    views = {name: View.of(name, spec, "i") for name in "xy"}
    context = {"lanes": Lanes("i", width), "chains": chains, "steps": steps}
    launch = Tiling("ops/multiply_add.jinja", views, Grid({"i": spec.size}, {"i": width}), width, context).launch(
        "multiply_add", info, None
    )
    plan = Plan((Buffer("x", "input", spec), Buffer("y", "output", spec)), (launch,))
    arrays = (device.to_device(random_array(spec, np.random.default_rng(0), 0.1, 0.9)), device.allocate(spec))
    return 2 * chains * steps * spec.size / _best_seconds(device, _runner(device, plan, arrays))


def _runner(device: Device, plan: Plan, arrays: tuple[DeviceArray, ...]) -> Callable[[], None]:
    executor = Executor(device, plan)
    executor.run(arrays)
    return lambda: executor.enqueue(arrays, prepared=True)


def _best_seconds(device: Device, run: Callable[[], None]) -> float:
    """The best of many short samples, since on a busy machine few go undisturbed."""
    first = device.stopwatch(run)
    runs = min(math.ceil(_SAMPLE_SECONDS / first), _LONGEST_BATCH)
    count = min(max(round(_SECONDS / (runs * first)), _FEWEST_SAMPLES), _MOST_SAMPLES)
    return min(device.stopwatch(run, runs) for _ in range(count))
