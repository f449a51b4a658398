"""Measures how soon an exported network answers from a warm cache, how much memory it holds, and how fast it runs.

    python tools/export_start.py [--network resnet18] [--device vulkan] [--dtype f16] [--keep DIR]

The network has random weights. Times are those of the whole demo, from its start to its written output. What the
driver itself takes is the peak of the same demo for one tiny operator.
"""

import argparse
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from kernwright.bench.architectures import ARCHITECTURES, build

WARM_STARTS, REPEATS = 5, 100


def output_of(*command):
    done = subprocess.run(list(map(str, command)), check=False, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def exported(folder, *arguments):
    """Builds an export, and returns its demo's command line and its buffers."""
    output_of(sys.executable, "-m", "kernwright", "export", *arguments, "-o", folder)
    subprocess.run(["make", "-s", "-C", folder], check=True)
    buffers = json.loads((folder / "manifest.json").read_text())["buffers"]
    ends = [own for own in buffers if own["role"] in ("input", "output")]
    for own in ends:
        (folder / f"{own['name']}.bin").write_bytes(bytes(own["bytes"]))
    return [folder / "demo", "--cache", folder / "cache", *(folder / f"{own['name']}.bin" for own in ends)], buffers


def measured(command):
    """CPU seconds, wall-clock seconds and peak megabytes."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    printed = output_of(*command)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - began
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return cpu, wall, float(re.search(r"peak memory: ([\d.]+)", printed)[1])


def warm(command):
    return [statistics.median(own) for own in zip(*(measured(command) for _ in range(WARM_STARTS)), strict=True)]


def megabytes(buffers, *roles):
    return sum(own["bytes"] for own in buffers if own["role"] in roles) / 1e6


def report_latency(command, path, options):
    """Each run is waited for, and its inputs are already on the device."""
    printed = output_of(command[0], "--repeat", REPEATS, *command[1:])
    library = re.search(r"without copying the inputs and outputs: ([\d.]+)", printed)[1]
    python = json.loads(output_of(sys.executable, "-m", "kernwright", "run", path, *options, "--json"))["seconds"]
    print(f"one run: {library} ms in the library, and {python * 1e3:.3f} ms from Python")


def report(folder, network, device, dtype):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(build(network), path := folder / "network.onnx")
    options = [f"--device={device}"] * bool(device)
    tiny, _ = exported(folder / "tiny", "softmax", "--x", "1x16", *options)
    options += [f"--dtype={dtype}"] * bool(dtype)
    command, buffers = exported(folder / "network", path, *options)
    measured(tiny)
    print("first start: {:.2f} s of CPU time, {:.2f} s by the clock, peak {:.1f} MB".format(*measured(command)))
    cpu, wall, peak = warm(command)
    print(f"warm start: {cpu:.2f} s of CPU time, {wall:.2f} s by the clock, peak {peak:.1f} MB")
    driver = warm(tiny)[2]
    weights = megabytes(buffers, "weights", "prepared", "table")
    activations = megabytes(buffers, "input", "output", "scratch")
    print(f"the driver takes {driver:.1f} MB, the weights {weights:.1f} MB and the activations {activations:.1f} MB")
    print(f"beyond the driver: {peak - driver:.1f} MB, {(peak - driver) / (weights + activations):.1%} of the two")
    report_latency(command, path, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--network", choices=ARCHITECTURES, default="resnet18")
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--keep", type=Path, help="a folder for the exports, in place of a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(arguments.keep or Path(folder), arguments.network, arguments.device, arguments.dtype)


if __name__ == "__main__":
    main()
