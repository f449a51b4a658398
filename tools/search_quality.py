"""How near ten seconds of tuning come to the exhaustive best, and how well separate runs agree.

Usage: python tools/search_quality.py [RESULTS.json]
"""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import kernwright
from kernwright import TensorSpec, describe, ops
from kernwright.bench.timing import Contender, time_interleaved
from kernwright.store.files import write_file

SECONDS, RUNS = 10, 5
LAYERS = [
    describe(ops.depthwise_conv2d, TensorSpec((64, 96, 112, 112)), TensorSpec((96, 1, 3, 3)), stride=2, padding=1),
    describe(ops.depthwise_conv2d, TensorSpec((256, 576, 14, 14)), TensorSpec((576, 1, 3, 3)), padding=1),
    describe(ops.lrn, TensorSpec((128, 96, 55, 55))),
]


def tuned_from_nothing(problem, **budget):
    """With no records, no shipped winners, and nothing in the driver's own cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(dict.fromkeys(("KERNWRIGHT_HOME", "CUDA_CACHE_PATH", "POCL_CACHE_DIR"), folder))
        return kernwright.tune(problem, **budget)


def seconds_of(problem, configs, device):
    inputs = problem.op.tuning_inputs(problem, np.random.default_rng(0))
    arrays, out = [device.to_device(array) for array in inputs.values()], device.empty(problem.output.shape)
    calls = [functools.partial(kernwright.prepare(problem, config=config), *arrays, out=out) for config in configs]
    return list(time_interleaved({str(at): Contender(call, device.finish) for at, call in enumerate(calls)}).values())


def quality(problem, device):
    count = len(kernwright.configs(problem))
    results = [tuned_from_nothing(problem, seconds=SECONDS, seed=seed) for seed in range(RUNS)]
    results.append(tuned_from_nothing(problem, trials=count))
    with tempfile.TemporaryDirectory() as os.environ["KERNWRIGHT_HOME"]:
        *runs, swept = seconds_of(problem, [result.config for result in results], device)
    return {
        "config_id": problem.config_id,
        "device": device.name,
        "configs": count,
        "trials": [len(result.trials) for result in results[:RUNS]],
        "share_of_best": [round(min(swept, *runs) / seconds, 4) for seconds in runs],
        "spread": round(max(runs) / min(runs) - 1, 4),
    }


if __name__ == "__main__":
    os.environ["KERNWRIGHT_SHIPPED"] = "0"
    rows = []
    for layer in LAYERS:
        rows.append(quality(layer, kernwright.get_device()))
        print(rows[-1], flush=True)
        if sys.argv[1:]:
            write_file(Path(sys.argv[1]), json.dumps(rows, indent=1) + "\n")
