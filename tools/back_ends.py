"""Times one GPU through Vulkan beside its other back ends, by the method of `kernwright bench`.

Usage: python tools/back_ends.py memory|gemm|networks [-o FILE]

It tunes nothing, and runs the best variants known. OpenCL gets the faster of that and its default.
"""

import argparse
import functools
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import kernwright
from kernwright import TensorSpec
from kernwright.algorithms.variants import Variants
from kernwright.bench import suites
from kernwright.bench.architectures import build
from kernwright.bench.results import Case, Results, summary
from kernwright.bench.timing import Contender, time_interleaved
from kernwright.graph.checking import error_of, reference, tolerance_of


@functools.cache
def random_memory(device, dtype, position):
    """One large array for each place among a call's tensors, so that no case has to make data of its own."""
    pattern = np.random.default_rng(0).uniform(0.1, 200 if dtype.kind == "u" else 1, 1 << 20).astype(dtype)
    return device.to_device(np.tile(pattern, 96))


def contender(kernel, problem, device):
    specs = [*problem.inputs.values(), problem.output]
    *inputs, out = (device.view(random_memory(device, own.dtype, at), own, 0) for at, own in enumerate(specs))
    return Contender(functools.partial(kernel, *inputs, out=out), device.finish)


def operator_case(problem):
    vulkan, opencl = kernwright.get_device("vulkan"), kernwright.get_device("opencl")
    ours = kernwright.prepare(problem, vulkan)
    contenders = {"tuned": contender(ours, problem, vulkan)}
    for name, config in (("known", None), ("default", Variants(problem, opencl.info).default)):
        contenders[name] = contender(kernwright.prepare(problem, opencl, config), problem, opencl)
    times, op = time_interleaved(contenders), problem.op
    seconds = {"tuned": times["tuned"], "OpenCL": min(times["known"], times["default"])}
    return Case(problem.config_id, op.bytes_moved(problem), op.flops(problem), ours.config, ours.origin, seconds)


def network_case():
    """MobileNetV2 at batch 1 in f16, beside PyTorch if that is installed."""
    x, contenders = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32), {}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(build("mobilenet_v2", 1).SerializeToString())
        for name, api in (("OpenCL", "opencl"), ("OpenGL ES", "gles"), ("tuned", "vulkan")):
            model = kernwright.load_onnx(path, dtype="f16", device=api)
            [key] = model.inputs
            run = functools.partial(model.run, {key: model.device.to_device(x)})
            [expected] = reference(path, {key: x}).values()
            if error_of(run()[0].get(), expected) > tolerance_of(model):
                raise SystemExit(f"the output through {api} is wrong")
            contenders[name] = Contender(run, model.device.finish)
        if find_spec("torch"):
            from kernwright.bench.peers import pytorch_network

            contenders |= pytorch_network.contenders(path, "f16", x, model.device)
    tuned = sum(layer.origin == "tuned" for layer in model.layers)
    origin = "tuned" if tuned == len(model.layers) else f"{tuned} of {len(model.layers)} layers tuned"
    config = {"layout": model.layout, "launches": sum(layer.launches for layer in model.layers)}
    return Case("mobilenet_v2_f16_batch1", 0, 0, config, origin, time_interleaved(contenders))


def problems_of(suite):
    square = TensorSpec((4096, 4096), "f16")
    return list(suites.memory(False)) if suite == "memory" else [kernwright.describe("gemm", square, square)]


def report(suite, cases, output):
    info = kernwright.get_device("vulkan").info
    results = Results(suite, info.key, info.driver)
    for case in cases:
        results.add(case)
        print(case.config_id, case.origin, *(f"{name}: {time * 1e6:.1f} µs" for name, time in case.seconds.items()))
    print("Against OpenCL: geometric mean {:.3f}, worst {:.3f}".format(*summary(cases, "OpenCL")))
    if output:
        results.save(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=["memory", "gemm", "networks"])
    parser.add_argument("-o", "--output", type=Path)
    options = parser.parse_args()
    if options.suite == "networks":
        measured = [network_case()]
    else:
        measured = [operator_case(problem) for problem in problems_of(options.suite)]
    report(options.suite, measured, options.output)
