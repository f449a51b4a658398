"""Measures a GPU's figures into results/NAME, results/NAME-vulkan and results/NAME-gles.

Usage: python tools/measure_gpu.py NAME [PART ...] [--into FOLDER]

Run it on an idle machine that has PyTorch, onnx and onnxruntime. Every command starts with no tuning records. One that
fails does not stop the others. Afterwards write each folder's about.json, and run tools/figures.py.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from kernwright.bench.results import Results

TOOLS = Path(__file__).parent
APIS = ("opencl", "vulkan", "gles")
BLIND_CASE, BLIND_PROFILES, BLIND_SECONDS = "mobilenet_v2_f32_batch64", ("mali", "adreno"), 120
#: The lines of each part. One starts with a tool or with `kernwright`, and {API} stands for that back end's folder.
COMMANDS = {
    "operators": [
        *(
            f"kernwright bench {suite} --seconds 0 --peers none -o {{opencl}}/{suite}.json"
            for suite in ("norms", "chains", "unseen", "awkward", "narrow")
        ),
        "kernwright bench gemm --only f16_4096x4096_n4096 --seconds 0 --peers torch -o {opencl}/gemm.json",
        "kernwright bench attention --only f16_8x16x1024x64 --seconds 0 --peers torch -o {opencl}/attention.json",
        "kernwright bench integers --only s8_4096x4096 --seconds 0 --peers torch -o {opencl}/integers.json",
    ],
    "networks": [
        "kernwright bench networks --seconds 0 --peers torch -o {opencl}/networks.json",
        "kernwright bench networks --only f16_batch1 --device vulkan --seconds 0 --peers torch"
        " -o {vulkan}/networks.json",
        "kernwright bench networks --only v2_f16_batch1 --device gles --seconds 0 --peers torch"
        " -o {gles}/networks.json",
    ],
    "tuned": [
        "kernwright bench narrow --only nbits --only 8192 --seconds 10 --peers none -o {opencl}/narrow-tuned.json",
        "kernwright bench networks --only v2_f16_batch1 --device vulkan --seconds 65 --peers torch"
        " -o {vulkan}/networks-tuned.json",
    ],
    "back-ends": [
        "back_ends.py memory -o {vulkan}/memory.json",
        "back_ends.py gemm -o {vulkan}/gemm.json",
        "back_ends.py networks -o {vulkan}/back-ends.json",
    ],
    "features": [f"feature_gains.py {api} -o {{vulkan}}/features-{api}.json" for api in APIS],
    "start": ["first_load.py", "export_start.py --network mobilenet_v2 --dtype f16 --device vulkan"],
}
PARTS = (*COMMANDS, "blind")


def arguments_of(line, folders):
    """A benchmark times its cases anew, though its file may hold them."""
    program, *words = (word.format(**folders) for word in shlex.split(line))
    return ["-m", program, *words, "--again"] if program == "kernwright" else [str(TOOLS / program), *words]


def succeeds(line, folders, **variables):
    print(f"\n== {line}", flush=True)
    with tempfile.TemporaryDirectory() as home:
        began, environment = time.monotonic(), {**os.environ, "KERNWRIGHT_HOME": home, **variables}
        status = subprocess.run([sys.executable, *arguments_of(line, folders)], env=environment, check=False).returncode
    print(f"== {'failed' if status else 'done'} in {time.monotonic() - began:.0f} s", flush=True)
    return not status


def timed_blind(profile, seconds):
    """The results of one network with another GPU's profile and no shipped winners, or None."""
    line = f"kernwright bench networks --only {BLIND_CASE} --seconds {seconds} --peers none -o {{folder}}/blind.json"
    with tempfile.TemporaryDirectory() as folder:
        timed = succeeds(line, {"folder": folder}, KERNWRIGHT_PROFILE=profile, KERNWRIGHT_SHIPPED="0")
        return Results.load(Path(folder, "blind.json")) if timed else None


def blind_test(path):
    cases = []
    for profile in BLIND_PROFILES:
        if not (untuned := timed_blind(profile, 0)) or not (tuned := timed_blind(profile, BLIND_SECONDS)):
            return False
        [case], before = tuned.cases, {"untuned": untuned.cases[0].seconds["tuned"]}
        cases.append(replace(case, config={**case.config, "profile": profile}, seconds=case.seconds | before))
        replace(tuned, cases=cases).save(path)
    return True


def measure(part, folders):
    if part == "blind":
        return blind_test(folders["opencl"] / "blind.json")
    outcomes = [succeeds(line, folders) for line in COMMANDS[part]]
    return all(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the card, such as h200")
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(PARTS)}; all if none is given")
    parser.add_argument("--into", type=Path, default=TOOLS.parent / "results")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {', '.join(sorted(unknown))}")
    folders = {api: options.into / f"{options.name}-{api}".removesuffix("-opencl") for api in APIS}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    failed = [part for part in options.parts or PARTS if not measure(part, folders)]
    return f"Commands failed in: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
