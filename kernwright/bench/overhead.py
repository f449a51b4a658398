"""What a call costs on the host, beyond the driver's own enqueue."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kernwright import ops
from kernwright.api.describing import describe, op_of
from kernwright.api.tuning import prepare
from kernwright.backends.device import Device
from kernwright.core.dtypes import F32
from kernwright.runtime.executor import Executor
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path

_IMAGE, _CHANNELS, _MATRIX = (1, 4, 4, 4), (4,), (4, 4)
_WINDOW = {"stride": (1, 1), "padding": (1, 1, 1, 1), "dilation": (1, 1), "activation": ("clamp", 0.0, 6.0)}
#: Each operator with all of its tensors, and its parameters in their costliest form. The tensors are tiny, so that
#: the device keeps up.
_CALLS: dict[str, tuple[list[tuple[int, ...]], dict[str, Any]]] = {
    "depthwise_conv2d": ([_IMAGE, (4, 1, 3, 3), _CHANNELS], _WINDOW),
    "space_to_batch": ([_IMAGE], {"block": (2, 2), "padding": ((0, 2), (0, 2))}),
    "batch_to_space": ([(4, 4, 2, 2)], {"block": (2, 2), "crop": ((0, 1), (0, 1))}),
    "reorg": ([_IMAGE], {"stride": 2}),
    "lrn": ([_IMAGE], {"size": 3}),
    "batch_norm": ([_IMAGE, *[_CHANNELS] * 4], {"activation": ("leaky_relu", 0.1)}),
    "interleave4x4": ([_MATRIX], {}),
    "transpose1xw": ([_MATRIX], {}),
    "gemm": ([_MATRIX] * 3, {"alpha": 0.5, "activation": "relu"}),
    "gemm_nbits": ([(4, 32), (4, 1, 16), (4, 1), (4, 1), _CHANNELS], {"activation": "relu"}),
    "conv2d": ([_IMAGE, (4, 4, 3, 3), _CHANNELS, _IMAGE], _WINDOW),
    "conv_transpose2d": ([_IMAGE, (4, 4, 3, 3), _CHANNELS], _WINDOW),
    "pool2d": ([_IMAGE], {"kernel": (3, 3), "padding": (1, 1, 1, 1)}),
    "elementwise": ([_IMAGE] * 2, {"function": "add", "activation": "relu"}),
    "reduce_mean": ([_IMAGE], {"axes": (2, 3)}),
    "softmax": ([_MATRIX], {}),
    "resize": ([_IMAGE], {"size": (8, 8)}),
    "depth_to_space": ([_IMAGE], {"block": 2}),
    "transpose": ([_IMAGE], {"axes": (0, 2, 3, 1)}),
    "slice": ([_MATRIX], {"starts": (0, 1), "stops": (4, 3)}),
    "pad": ([_MATRIX], {"before": (0, 1), "after": (1, 0)}),
    "concat": ([_IMAGE] * 2, {"axis": 1}),
    "cast": ([_IMAGE], {"dtype": "f32"}),
    "layer_norm": ([_MATRIX, _CHANNELS, _CHANNELS], {"axis": 1, "epsilon": 1e-6}),
    "rms_norm": ([_MATRIX, _CHANNELS], {"axis": 1, "epsilon": 1e-6}),
    "group_norm": ([_IMAGE, _CHANNELS, _CHANNELS], {"groups": 2, "activation": ("leaky_relu", 0.1)}),
    "attention": ([*[_IMAGE] * 3, _MATRIX], {"scale": 0.5, "causal": True}),
}
_PAIRS_A_ROUND = 10


def measure_overhead(device: Device, rounds: int = 200) -> list[dict[str, Any]]:
    """One row for each operator, in microseconds a call.

    `bare_us` is the driver's enqueue of the same kernels with their arguments already set. The others are what is
    added to it: by a prepared kernel on the same arrays, by one whose arrays all change from call to call, and by
    the function of `kernwright.ops` with `out`.
    """
    rows = []
    for name in _CALLS:
        best = _best_seconds(device, _ways_to_call(device, name), rounds)
        bare = best.pop("bare")
        added = {f"{way}_us": 1e6 * (seconds - bare) for way, seconds in best.items()}
        rows.append({"operator": name, "bare_us": 1e6 * bare, **added})
    return rows


def _ways_to_call(device: Device, name: str) -> dict[str, Callable[[], object]]:
    """Each makes two calls, so that one of them can alternate."""
    operator, (shapes, params) = getattr(ops, name), _CALLS[name]
    op = op_of(operator)
    arrays = [np.ones(shape, op.input_dtype(tensor, F32)) for tensor, shape in zip(op.tensors, shapes, strict=False)]
    inputs, others = ([device.to_device(array) for array in arrays] for _ in range(2))
    kernel = prepare(describe(operator, *inputs, **params), device)
    out, other_out = (device.empty(kernel.problem.output.shape) for _ in range(2))
    executor = Executor(device, kernel._plan, BinaryCache(cache_path()))
    executor.run([*inputs, out])

    def bare() -> None:
        for launcher in executor._each_call:
            launcher.enqueue(None)
            launcher.enqueue(None)

    return {
        "bare": bare,
        "prepared": lambda: (kernel(*inputs, out=out), kernel(*inputs, out=out)),
        "alternating": lambda: (kernel(*inputs, out=out), kernel(*others, out=other_out)),
        "ops": lambda: (operator(*inputs, **params, out=out), operator(*inputs, **params, out=out)),
    }


def _best_seconds(device: Device, ways: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The least of many short rounds, taken in turn: other work on the machine can only add time."""
    best = dict.fromkeys(ways, math.inf)
    for _ in range(rounds):
        for way, pair in ways.items():
            pair()
            start = time.perf_counter()
            for _ in range(_PAIRS_A_ROUND):
                pair()
            best[way] = min(best[way], (time.perf_counter() - start) / (2 * _PAIRS_A_ROUND))
            device.finish()
    return best
