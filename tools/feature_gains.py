"""Times kernels with each optional feature of a device, and without it.

Usage: python tools/feature_gains.py DEVICE [-o FILE]

Each side gets the best of the same search: the guess of each listed algorithm, and configs one knob away from it.
The two winners are checked against the reference, and then take turns under the device's own clock.
"""

import argparse
import contextlib
import json
import random
import statistics
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import kernwright
from kernwright import TensorSpec, constant, describe
from kernwright.algorithms.variants import ALGORITHM, Variants
from kernwright.core.device_info import Feature
from kernwright.core.digest import package_digest
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.runtime.executor import Executor
from kernwright.store.files import write_file
from kernwright.tuner.measure.fixture import Fixture
from kernwright.tuner.measure.verifier import Verifier

NEIGHBOURS, RUNS, ROUNDS = 10, 10, 7


class Case(NamedTuple):
    feature: Feature
    name: str
    problem: Problem
    algorithms: tuple[str, ...]
    #: The knob that must be on, if the feature has one.
    knob: str = ""


def cases():
    def gemm(m, n, k, dtype, **more):
        return describe(
            "gemm", TensorSpec((m, k), dtype), TensorSpec((n, k) if more.get("trans_b") else (k, n), dtype), **more
        )

    def depthwise(shape, dtype, layout, **more):
        weights = (shape[1], 1, 3, 3) if layout == "NCHW" else (1, 3, 3, shape[3])
        tensors = TensorSpec(shape, dtype), TensorSpec(weights, dtype)
        return describe("depthwise_conv2d", *tensors, padding=1, layout=layout, **more)

    def attention(dtype, queries=512):
        keys = TensorSpec((8, 12, 512, 64), dtype)
        return describe("attention", TensorSpec((8, 12, queries, 64), dtype), keys, keys)

    image, weights = TensorSpec((32, 28, 28, 128), "f16"), constant(TensorSpec((128, 3, 3, 128), "f16"))
    conv = describe("conv2d", image, weights, padding=1, layout="NHWC")
    blocks, units = ("direct", "staged"), ("matrices", "blocks", "pipelined_blocks")
    half = {"arithmetic": "f16"}
    rows = [
        (Feature.HALF_ARITHMETIC, "GEMM 2048³, blocks", gemm(2048, 2048, 2048, "f16", **half), ("blocks",), "half"),
        (
            Feature.HALF_ARITHMETIC,
            "GEMM 2048³, register tiles",
            gemm(2048, 2048, 2048, "f16", **half),
            ("direct",),
            "half",
        ),
        (
            Feature.HALF_ARITHMETIC,
            "Depthwise 64x56x56x144",
            depthwise((64, 56, 56, 144), "f16", "NHWC", **half),
            ("direct",),
            "half",
        ),
        (Feature.STORAGE_16BIT, "Depthwise 256x960x7x7, f16", depthwise((256, 960, 7, 7), "f16", "NCHW"), blocks),
        (
            Feature.STORAGE_8BIT,
            "Space to batch 32x384x65x65, u8",
            describe("space_to_batch", TensorSpec((32, 384, 65, 65), "u8"), block=2, padding=(2, 3, 2, 3)),
            ("direct", "flat"),
        ),
        (
            Feature.SUBGROUP_ARITHMETIC,
            "Layer norm 16384x768, f16",
            describe("layer_norm", TensorSpec((16384, 768), "f16")),
            ("teams",),
            "subgroups",
        ),
        (
            Feature.SUBGROUP_ARITHMETIC,
            "Softmax 64x1000",
            describe("softmax", TensorSpec((64, 1000))),
            ("teams",),
            "subgroups",
        ),
        (
            Feature.SUBGROUP_ARITHMETIC,
            "Matrix by vector 1000x1280, f16",
            gemm(1, 1000, 1280, "f16", trans_b=True),
            ("matvec",),
            "subgroups",
        ),
        (Feature.SUBGROUP_ARITHMETIC, "Attention 8x12x512x64", attention("f32"), ("blocks",), "subgroups"),
        (
            Feature.TEXEL_BUFFERS,
            "GEMM 2048³, f16, register tiles",
            gemm(2048, 2048, 2048, "f16"),
            ("direct",),
            "texture",
        ),
        (
            Feature.TEXEL_BUFFERS,
            "Depthwise 64x56x56x144, f16",
            depthwise((64, 56, 56, 144), "f16", "NHWC"),
            ("direct",),
            "texture",
        ),
        (
            Feature.INTEGER_DOT_PRODUCT,
            "GEMM 2048³, s8, blocks",
            gemm(2048, 2048, 2048, "s8", trans_b=True),
            ("blocks",),
            "dot",
        ),
        (Feature.COOPERATIVE_MATRIX, "GEMM 2048³", gemm(2048, 2048, 2048, "f16"), units),
        (Feature.COOPERATIVE_MATRIX, "3x3 convolution 32x28x28x128", conv, units),
        (Feature.COOPERATIVE_MATRIX, "Attention 8x12x512x64", attention("f16"), units),
    ]
    return [Case(*row) for row in rows]


def candidates(case, info):
    """Plans by config. The feature's knob is on wherever the device has it."""
    variants, generator = Variants(case.problem, info), random.Random(0)
    needed = {case.knob} if case.knob and info.has(case.feature) else set()
    configs = [
        own for own in variants.configs() if needed <= own.keys() and ("texture" not in own or "texture" in needed)
    ]
    chosen = []
    for guess in (own for own in variants.starting_points() if own[ALGORITHM] in case.algorithms):

        def distance(config, guess=guess):
            return sum(config.get(name) != value for name, value in guess.items())

        own = [config for config in configs if config[ALGORITHM] == guess[ALGORITHM]]
        chosen += sorted(generator.sample(own, len(own)), key=distance)[: 1 + NEIGHBOURS]
    return [(config, variants.plan(config)) for config in chosen]


class Contest:
    """Making one builds the kernels and computes the reference. Only `run` needs the device to itself."""

    def __init__(self, case, device):
        self.case, info = case, device.info
        without = replace(info, features=tuple(own for own in info.features if own != case.feature))
        self._verifier = Verifier(device, Fixture.of(case.problem))
        self._sides = {"on": candidates(case, info), "off": candidates(case, without)}
        if info.api == "vulkan":  # The launches of one plan are built side by side.
            launches = [own for side in self._sides.values() for _, plan in side for own in plan.launches]
            device.launchers(Plan((), tuple(launches)), None)
        self._executors = {plan.hash: Executor(device, plan) for side in self._sides.values() for _, plan in side}

    def run(self):
        winners = {name: min(side, key=lambda own: self._seconds(own[1])) for name, side in self._sides.items()}
        for config, plan in winners.values():
            if fault := self._verifier.fault(*self._verifier.load(plan)):
                raise SystemExit(f"{self.case.name} is wrong with {config}: {fault}")
        rounds = [{name: self._seconds(plan) for name, (_, plan) in winners.items()} for _ in range(ROUNDS)]
        sides = {
            name: {"config": config, "seconds": statistics.median(own[name] for own in rounds)}
            for name, (config, _) in winners.items()
        }
        return {"feature": self.case.feature, "case": self.case.name, **sides}

    def _seconds(self, plan):
        executor = self._executors[plan.hash]
        with contextlib.suppress(kernwright.DeviceError):  # Too many registers for the group, for one.
            executor.run(self._verifier.arrays)
            executor.device.finish()
            return executor.seconds(range(RUNS)) / RUNS
        return float("inf")


def line(result):
    on, off = (result[side]["seconds"] for side in ("on", "off"))
    return f"{result['feature']:20} {result['case']:34} off {off * 1e6:7.1f} µs, on {on * 1e6:7.1f} µs: {off / on:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device")
    parser.add_argument("-o", "--output", type=Path)
    options = parser.parse_args()
    device, results = kernwright.get_device(options.device), []
    for case in (case for case in cases() if device.info.has(case.feature)):
        if candidates(case, device.info):
            results.append(Contest(case, device).run())
            print(line(results[-1]))
    if options.output:
        content = {"device": device.info.key, "driver": device.info.driver, "code": package_digest(), "cases": results}
        write_file(options.output, json.dumps(content, indent=1) + "\n")
