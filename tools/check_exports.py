"""Exports each NAME.onnx of a folder, builds it, runs its demo on NAME.npz, and compares it with onnxruntime.

    python tools/check_exports.py FOLDER [--device vulkan] [--safe-default] [PATTERN ...]

A model whose name starts with f16_ is exported in f16. One whose name starts with q_ is quantized, and is held to the
same looser bound.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

STRICT = "CFLAGS=-std=c99 -Wall -Wextra -pedantic -Werror"


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    # Vulkan's validation layers write to standard output.
    if done.returncode or "Validation Error" in done.stdout:
        raise AssertionError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done


def expected(path, inputs):
    """The inputs in the model's order, and the outputs. One that the model lists twice is exported once."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    names = list(dict.fromkeys(own.name for own in session.get_outputs()))
    return [inputs[own.name] for own in session.get_inputs()], session.run(names, inputs)


def compare(got, want, tolerance):
    assert got.size == want.size, f"{got.size} elements instead of {want.size}"
    if want.dtype.kind == "f":
        error = np.abs(got.astype(float) - want.ravel()).max() / max(np.ptp(want), np.abs(want).max())
        assert error <= tolerance, f"off by {error:.1e} of the range"
    else:
        share = np.mean(got != want.ravel())
        assert share <= (tolerance if tolerance > 1e-3 else 0), f"{share:.1%} of the integers differ"


def check(path, folder, device, flags):
    inputs = dict(np.load(path.with_suffix(".npz")))
    ordered, wanted = expected(path, inputs)
    options = [f"--shape={name}={'x'.join(map(str, x.shape))}" for name, x in inputs.items() if x.ndim]
    options += ["--dtype=f16"] * path.name.startswith("f16_") + [f"--device={device}"] * bool(device)
    run(sys.executable, "-m", "kernwright", "export", path, *options, *flags, "-o", folder)
    run("make", "-C", folder, STRICT)
    files = [folder / f"tensor{position}.bin" for position in range(len(ordered) + len(wanted))]
    for values, file in zip(ordered, files, strict=False):
        values.tofile(file)
    run(folder / "demo", *flags, *files)
    for want, file in zip(wanted, files[len(ordered) :], strict=True):
        compare(np.fromfile(file, want.dtype), want, 2e-2 if path.name.startswith(("f16_", "q_")) else 1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--device")
    parser.add_argument("--safe-default", action="store_true", help="run the safe default, not the device's variant")
    arguments = parser.parse_intermixed_args()
    if os.environ.get("KERNWRIGHT_VULKAN_VALIDATE", "0") not in ("", "0"):
        os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
        os.environ["VK_LAYER_ENABLES"] = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
    paths = sorted({path for pattern in arguments.patterns for path in arguments.folder.glob(f"{pattern}.onnx")})
    right = 0
    for path in paths:
        try:
            with tempfile.TemporaryDirectory() as folder:
                check(path, Path(folder), arguments.device, ["--safe-default"] * arguments.safe_default)
            right, verdict = right + 1, "right"
        except AssertionError as error:
            verdict = str(error)
        print(f"{path.stem:42}{verdict}", flush=True)
    print(f"{right} of {len(paths)} exports are right")
    return int(not paths or right < len(paths))


if __name__ == "__main__":
    sys.exit(main())
