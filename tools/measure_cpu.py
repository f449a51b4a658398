"""Measures the CPU's figures into results/NAME-pocl, and rewrites the pages that show them.

Run it on an idle machine. It times the peers that are installed, and needs onnx and onnxruntime. If it is stopped, the
same command goes on from there. To measure a machine again, or to drop its figures, delete its folder first.

Usage: python tools/measure_cpu.py NAME [--seconds 4] [--network-seconds 90] [--suites networks,gemm,memory,conv]
"""

import argparse
import json
import os
import subprocess
import sys
from importlib.metadata import distributions

import figures

import kernwright
from kernwright.store.files import write_file

PEERS = ("torch", "onnxruntime", "numpy")


def bench(suite, *options):
    command = [sys.executable, "-m", "kernwright", "bench", suite, "--device", "cpu", "--json", *map(str, options)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def about(options):
    info = kernwright.get_device("cpu").info
    peers = sorted({f"{own.name} {own.version}" for own in distributions() if own.name in PEERS})
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores of `{info.name}`",
        "software": ", ".join([info.driver, *peers]),
        "tuning": f"{options.seconds:g} s a case, and {options.network_seconds:g} s a network",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name", help="the processor, such as xeon")
    parser.add_argument("--seconds", type=float, default=4, help="of tuning for each case")
    parser.add_argument("--network-seconds", type=float, default=90, help="of tuning for each network")
    parser.add_argument("--suites", default="networks,gemm,memory,conv")
    options = parser.parse_args()
    folder = figures.RESULTS / f"{options.name}-pocl"
    for suite in options.suites.split(","):
        seconds = options.network_seconds if suite == "networks" else options.seconds
        bench(suite, "--seconds", seconds, "--output", folder / f"{suite}.json")
    write_file(folder / "overhead.json", bench("overhead"))
    write_file(folder / "about.json", json.dumps(about(options), indent=1) + "\n")
    figures.main()


if __name__ == "__main__":
    main()
