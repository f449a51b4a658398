"""A squeeze-and-excitation in NHWC as one layer: the mean of each channel, two small products, and the gating.

Apart, each of those takes little more than the time of a launch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.movement import Movement
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.index import unflattened
from kernwright.codegen.view import View, merge_where_possible
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, HostArray
from kernwright.core.epilogue import RESULT
from kernwright.core.expression import load
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.block_tiles import stage_epilogue
from kernwright.operators.common import activations
from kernwright.operators.common.images import EDGES
from kernwright.operators.conv2d import Conv2d

SQUEEZE = "squeeze"
#: What one work-group reads in the time that the other launches would take, on a GPU with many images or not.
_MOST_BYTES, _MOST_BYTES_ALONE = 1 << 20, 1 << 18


class Excitation(Op):
    """Gives the gate of each image and channel, or the image times its gate."""

    name = "excitation"
    tensors = ("x", "squeeze_weights", "squeeze_bias", "weights", "bias")
    packable = ("squeeze_weights", "weights")
    takes_epilogue = True

    def problem(self, *, x: TensorSpec, squeeze: Problem, excite: Problem, gated: TensorSpec | None = None) -> Problem:
        """From the problems of the two 1x1 convolutions. `gated` is the output, if that is to be the image."""
        inputs = {"x": x, **{f"{SQUEEZE}_{name}": spec for name, spec in squeeze.inputs.items() if name != "x"}}
        inputs |= {name: spec for name, spec in excite.inputs.items() if name != "x"}
        params = {"layout": "NHWC", f"{SQUEEZE}_activation": activations.as_argument(squeeze.epilogue.activation)}
        epilogue = excite.epilogue.then(load(RESULT) * load("x")) if gated else excite.epilogue
        constants = (*(f"{SQUEEZE}_{name}" for name in squeeze.constants), *excite.constants)
        return Problem(self, inputs, gated or excite.output, params, epilogue, constants)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        means = inputs["x"].mean((1, 2), np.float64, keepdims=True)
        hidden = stage_epilogue(problem, SQUEEZE).apply(means @ inputs["squeeze_weights"][:, 0, 0].T, inputs)
        sums = hidden @ inputs["weights"][:, 0, 0].T.astype(np.float64)
        return problem.epilogue.apply(np.broadcast_to(sums, problem.output.shape), inputs)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return [_ByImage()]

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"m{problem.inputs['weights'].shape[-1]}", "gated" * _gates(problem)]

    def kinship(self, problem: Problem) -> Any:
        return [problem.first_input.dtype.name, _gates(problem)]

    def tolerance(self, problem: Problem) -> float:
        """Each stage adds its own rounding."""
        return 3 * super().tolerance(problem)

    def flops(self, problem: Problem) -> int:
        return problem.first_input.size + 4 * problem.output.shape[0] * problem.inputs["weights"].size

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """The means of noise would all be near 0, so each image and channel gets a level of its own."""
        inputs, (images, _, _, channels) = super().tuning_inputs(problem, rng), problem.first_input.shape
        inputs["x"] += random_array(TensorSpec((images, 1, 1, channels), problem.first_input.dtype), rng)
        for name in self.packable:
            inputs[name] /= math.sqrt(inputs[name].shape[-1])
        return inputs

    def example(self, pick: Pick) -> dict[str, Any]:
        dtype, channels, hidden = pick(FLOATS), pick((3, 8, 24, 150)), pick((1, 4, 6, 37))
        x = TensorSpec((pick((1, 3)), pick(EDGES[:9]), pick(EDGES), channels), dtype)

        def stage(inputs: int, outputs: int, activation: str | None) -> Problem:
            tensors = TensorSpec((x.shape[0], 1, 1, inputs), dtype), TensorSpec((outputs, 1, 1, inputs), dtype)
            return Conv2d().problem(*tensors, pick((None, TensorSpec(outputs))), activation=activation, layout="NHWC")

        squeeze, excite = stage(channels, hidden, pick((None, "silu"))), stage(hidden, channels, "sigmoid")
        return {"x": x, "squeeze": squeeze, "excite": excite, "gated": pick((None, x))}


def _gates(problem: Problem) -> bool:
    return "x" in problem.epilogue.operands


def is_likely_faster(problem: Problem, device: DeviceInfo) -> bool:
    """Than the separate layers, where neither has been timed."""
    x = problem.first_input
    has_many = knobs.lockstep(device) and 8 * x.shape[0] >= device.cores
    return x.nbytes <= (_MOST_BYTES if has_many else _MOST_BYTES_ALONE) * x.shape[0]


class _ByImage(Algorithm):
    """Each of an image's `splits` work-groups works out the whole gate, and then stores its share of the pixels."""

    name = "groups"

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        x, (images, height, width, channels) = View.of("x", problem.first_input, "nhwc"), problem.output.shape
        if not problem.first_input.size:
            return None
        sizes = (64, 128, 256, 512, 1024) if knobs.lockstep(device) else (1,)
        space = {
            "vector_width": [own for own in knobs.vector_widths(device, channels) if own <= 8],
            "splits": [count for count in (1, 2, 4, 8, 16) if count <= height * width],
            "local_size": [size for size in sizes if size <= device.max_local_size],
        }
        guess = {
            "vector_width": min(knobs.preferred_width(device, x, "c"), 4),
            "splits": max(device.cores // images, 1),
            "local_size": 1024 if device.beliefs.sums > 64 else 256,
        }

        def allows(config: Config) -> bool:
            return WORD * sum(own.span for own in _local_views(problem, config).values()) <= device.local_memory

        return Space(space, guess, allows) if space["local_size"] else None

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, inputs, size = Steps(problem, device), problem.inputs, config["local_size"]
        views = {**output_views(problem, "nhwc"), "x": View.of("x", inputs["x"], "nhwc")}
        views = merge_where_possible(views, "hw", "w") or views
        views["squeeze_weights"] = View.of("squeeze_weights", inputs["squeeze_weights"], "mhwc")
        views |= {name: View.of(name, inputs[name], "m") for name in stage_epilogue(problem, SQUEEZE).operands}
        source = View.of("weights", inputs["weights"], "chwm")
        extents = {axis: source.extents[axis] for axis in "mc"}
        views["weights"] = steps.temporary("weights_across", extents, source.dtype, source)
        steps.move(Movement(source.as_bits(), views["weights"].as_bits(), extents, {}))
        grid = Grid({"n": problem.output.shape[0], "split": config["splits"]})
        context = {
            **_local_views(problem, config),
            "grid": grid,
            "pixels": {key: {at: own for at, own in views[key].extents.items() if at in "hw"} for key in ("x", OUTPUT)},
            "after_squeeze": stage_epilogue(problem, SQUEEZE),
            "unflattened": unflattened,
            "product": math.prod,
        }
        steps.run_together("ops/excitation.jinja", views, grid.items, size, config["vector_width"], context)
        return steps.plan()


def _local_views(problem: Problem, config: Config) -> dict[str, View]:
    """The parts of each channel's sum, and of each hidden value's. Each part is one work-item's."""
    width, size, (channels, *_, hidden) = config["vector_width"], config["local_size"], problem.inputs["weights"].shape
    vectors, pixels = ceil_div(channels, width), math.prod(problem.first_input.shape[1:3])
    shapes = {
        "by_channel": {"part": max(min(size // vectors, max(pixels, hidden)), 1), "c": vectors * width},
        "by_hidden": {"m": hidden, "part": max(min(size // hidden, vectors), 1)},
    }
    specs = {name: TensorSpec(axes.values(), F32) for name, axes in shapes.items()}
    return {name: replace(View.of(name, spec, list(shapes[name])), local=True) for name, spec in specs.items()}
