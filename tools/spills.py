"""Compiles the defaults of the gemm and conv suites for an Intel or an AMD GPU, and says which spill registers.

Usage: python tools/spills.py {intel,amd} [SUITE ...]

It needs no GPU. Debian's intel-opencl-icd has ocloc, and AMD's compiler is clang-15 with libclc-15.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from kernwright.algorithms.variants import Variants
from kernwright.bench.suites import SUITES
from kernwright.core.device_info import DeviceInfo
from kernwright.runtime.choice import choose

FEATURES = ("sized_integers", "driver_local_size", "lockstep", "fast_local_memory")
GIB = 1 << 30


def gpu(name, vendor, compute_units):
    return DeviceInfo(
        "opencl", name, vendor, "", "gpu", compute_units, 8 * GIB, 4 * GIB, 512 << 10, 64 << 10, 256, 16, 1, FEATURES
    )


def output_of(command, folder):
    return subprocess.run(command.split(), cwd=folder, check=True, text=True, capture_output=True).stdout


def intel_spill(folder):
    """In registers."""
    log = output_of("ocloc compile -file kernel.cl -device cfl", folder)
    return max(map(int, re.findall(r"spilled around (\d+)", log)), default=0)


def amd_spill(folder):
    """In bytes for each work-item."""
    target = "--target=amdgcn-mesa-mesa3d -mcpu=gfx900 -cl-std=CL1.2 -O3 -w"
    library = "-Xclang -mlink-builtin-bitcode -Xclang /usr/lib/clc/gfx900-amdgcn-mesa-mesa3d.bc"
    assembly = output_of(f"clang-15 {target} {library} -S -o - kernel.cl", folder)
    return max(map(int, re.findall(r"; ScratchSize: (\d+)", assembly)))


TARGETS = {
    "intel": (gpu("Intel(R) UHD Graphics 630", "Intel(R) Corporation", 24), intel_spill),
    "amd": (gpu("gfx900", "Advanced Micro Devices, Inc.", 64), amd_spill),
}


def spill(source, measure):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        return measure(folder)


def main(target, *suites):
    device, measure = TARGETS[target]
    problems = [problem for suite in suites or ("gemm", "conv") for problem in SUITES[suite](False)]
    spilled = 0
    for problem in problems:
        choice = choose(Variants(problem, device))
        if size := max(spill(launch.source, measure) for launch in choice.plan.launches):
            spilled += 1
            print(f"spills {size}: {problem.config_id} {choice.config}", flush=True)
    print(f"{spilled} of {len(problems)} defaults spill on {device.name}")
    return bool(spilled)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
