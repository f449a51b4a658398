"""Measures how soon an exported network answers from a warm cache, and how much memory it holds.

    python tools/export_start.py [--network resnet18] [--device vulkan] [--keep DIR]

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

WARM_STARTS = 5


def exported(folder, *arguments):
    """Builds an export, and returns its demo's command line and its buffers."""
    subprocess.run(
        [sys.executable, "-m", "kernwright", "export", *arguments, "-o", folder], check=True, stdout=subprocess.DEVNULL
    )
    subprocess.run(["make", "-s", "-C", folder], check=True)
    buffers = json.loads((folder / "manifest.json").read_text())["buffers"]
    ends = [own for own in buffers if own["role"] in ("input", "output")]
    for own in ends:
        (folder / f"{own['name']}.bin").write_bytes(bytes(own["bytes"]))
    return [folder / "demo", "--cache", folder / "cache", *(folder / f"{own['name']}.bin" for own in ends)], buffers


def measured(command):
    """CPU seconds, wall-clock seconds and peak megabytes."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - began
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return cpu, wall, float(re.search(r"peak memory: ([\d.]+)", printed)[1])


def warm(command):
    return [statistics.median(own) for own in zip(*(measured(command) for _ in range(WARM_STARTS)), strict=True)]


def megabytes(buffers, *roles):
    return sum(own["bytes"] for own in buffers if own["role"] in roles) / 1e6


def report(folder, network, options):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(build(network), folder / "network.onnx")
    tiny, _ = exported(folder / "tiny", "softmax", "--x", "1x16", *options)
    command, buffers = exported(folder / "network", folder / "network.onnx", *options)
    measured(tiny)
    print("first start: {:.2f} s of CPU time, {:.2f} s by the clock, peak {:.1f} MB".format(*measured(command)))
    cpu, wall, peak = warm(command)
    print(f"warm start: {cpu:.2f} s of CPU time, {wall:.2f} s by the clock, peak {peak:.1f} MB")
    driver = warm(tiny)[2]
    weights = megabytes(buffers, "weights", "prepared", "table")
    activations = megabytes(buffers, "input", "output", "scratch")
    print(f"the driver takes {driver:.1f} MB, the weights {weights:.1f} MB and the activations {activations:.1f} MB")
    print(f"beyond the driver: {peak - driver:.1f} MB, {(peak - driver) / (weights + activations):.1%} of the two")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--network", choices=ARCHITECTURES, default="resnet18")
    parser.add_argument("--device")
    parser.add_argument("--keep", type=Path, help="a folder for the exports, in place of a temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(
            arguments.keep or Path(folder), arguments.network, [f"--device={arguments.device}"] * bool(arguments.device)
        )


if __name__ == "__main__":
    main()
