"""Counts the trials that tuning makes through an agent on a slow link, beside those that it makes with no agent.

Usage: python tools/agent_delay.py [--delay MS] [--seconds S] [--rounds N] [--device D] [WHAT TO TUNE ...]

What to tune is spelled as for `kernwright tune`. By default it is a convolution, and then MobileNetV2. The agent runs
on this machine. Every run starts with no records and with empty caches, the drivers' too. The machine should be idle.
"""

import argparse
import json
import os
import queue
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

CONVOLUTION = "conv2d --x 1x32x28x28 --weights 64x32x3x3 --padding same"
CACHES = (
    "KERNWRIGHT_HOME",
    "POCL_CACHE_DIR",
    "MESA_SHADER_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
)


def carry(source, target, delay):
    """Each piece arrives `delay` seconds after it was sent, however many are on their way."""
    travelling = queue.SimpleQueue()

    def receive():
        while piece := os.read(source.fileno(), 1 << 20):
            travelling.put((time.monotonic() + delay, piece))
        travelling.put(None)

    threading.Thread(target=receive, daemon=True).start()
    with target:
        for due, piece in iter(travelling.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            target.write(piece)
            target.flush()


def relay(delay, program):
    agent = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    threading.Thread(target=carry, args=(sys.stdin, agent.stdin, delay), daemon=True).start()
    carry(agent.stdout, sys.stdout.buffer, delay)
    os._exit(agent.wait())


def kernwright(*arguments, **variables):
    command = [sys.executable, "-m", "kernwright", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return sys.exit(done.stderr) if done.returncode else done.stdout


def trials(arguments):
    with tempfile.TemporaryDirectory() as home:
        layers = json.loads(kernwright("tune", *arguments, "--json", **dict.fromkeys(CACHES, home)))
    return sum({layer["config_id"]: layer["trials"] or 0 for layer in layers}.values())


def usual_targets(folder):
    import onnx

    from kernwright.bench.architectures import build

    onnx.save(build("mobilenet_v2", 1, 224), folder / "mobilenet_v2.onnx")
    return [CONVOLUTION.split(), [str(folder / "mobilenet_v2.onnx")]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--delay", type=float, default=5, help="milliseconds, each way")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="0")
    options, target = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kernwright("agent", "-o", folder)
        subprocess.run(["make", "-s", "-C", folder], check=True)
        link = [sys.executable, "-S", __file__, "--relay", str(options.delay / 1e3), str(folder / "kernwright-agent")]
        for own in [target] if target else usual_targets(folder):
            arguments = [*own, "--seconds", options.seconds, "--device", options.device]
            counts = [
                (trials(arguments), trials([*arguments, "--agent", shlex.join(link)])) for _ in range(options.rounds)
            ]
            local, remote = map(sum, zip(*counts, strict=True))
            print(f"{Path(own[0]).name}: {local} trials locally, {remote} through the agent, {remote / local:.0%}")


if __name__ == "__main__":
    relay(float(sys.argv[2]), sys.argv[3]) if sys.argv[1:2] == ["--relay"] else main()
