"""Convolutions in NHWC as one layer, whose inner results never reach memory.

A depthwise one has a 1x1 expansion before it, a 1x1 projection after it, or both. A projection may instead follow the
gate of a squeeze-and-excitation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.units import matrix_units
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F16, F32, FLOATS, HostArray
from kernwright.core.epilogue import Epilogue
from kernwright.core.problem import Algorithm, Op, Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.block_tensor_cores import BlockTensorCores, pays_on_tensor_cores
from kernwright.operators.block_tiles import DEPTHWISE, EXPAND, BlockTiles, hidden_channels, stage_epilogue
from kernwright.operators.common import activations
from kernwright.operators.common.images import EDGES
from kernwright.operators.common.windows import Window
from kernwright.operators.conv2d import Conv2d
from kernwright.operators.gated_weights import GatedWeights

_CONV = Conv2d()
#: On a CPU, fusing pays once the results between the layers outgrow a core's cache.
_CORE_CACHE_BYTES = 1 << 20
#: On a GPU, scaling the weights by a gate pays once they are this much smaller than the image.
_PIXELS_FOR_EACH_OUTPUT = 64


class ConvBlock(Op):
    """Expands, filters or gates an image, and projects the result."""

    name = "conv_block"
    tensors = (
        "x",
        "expand_weights",
        "expand_bias",
        "depthwise_weights",
        "depthwise_bias",
        "gate",
        "weights",
        "bias",
        "residual",
    )
    packable = ("expand_weights", "depthwise_weights", "weights")
    takes_epilogue = True

    def problem(
        self,
        *,
        expand: Problem | None = None,
        depthwise: Problem | None = None,
        gate: TensorSpec | None = None,
        project: Problem | None = None,
    ) -> Problem:
        """From the problems of the separate convolutions. `gate` has a factor for each image and channel."""
        stages = {name: stage for name, stage in ((EXPAND, expand), (DEPTHWISE, depthwise)) if stage}
        first, *_, last = [own for own in (expand, depthwise, project) if own] * 2
        inputs, constants = {"x": first.first_input}, list[str]()
        params: dict[str, Any] = {"layout": "NHWC", **Window.of(depthwise or last)._asdict()}
        for name, stage in stages.items():
            inputs |= {f"{name}_{own}": spec for own, spec in stage.inputs.items() if own != "x"}
            constants += [f"{name}_{own}" for own in stage.constants]
            params[f"{name}_activation"] = activations.as_argument(stage.epilogue.activation)
        if project is None:
            return Problem(self, inputs, last.output, params, constants=tuple(constants))
        inputs |= ({"gate": gate} if gate else {}) | {
            name: spec for name, spec in project.inputs.items() if name != "x"
        }
        return Problem(
            self, inputs, project.output, params, project.epilogue, constants=(*constants, *project.constants)
        )

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        x = inputs["x"].astype(F32) * inputs["gate"] if "gate" in inputs else inputs["x"]
        window = {name: problem.params[name] for name in ("stride", "padding", "dilation")}
        for stage in (stage for stage in (EXPAND, DEPTHWISE) if f"{stage}_weights" in inputs):
            params = {**window, "groups": x.shape[-1]} if stage == DEPTHWISE else {}
            x = _convolved(x, inputs[f"{stage}_weights"], stage_epilogue(problem, stage), inputs, **params)
        return _convolved(x, inputs["weights"], problem.epilogue, inputs) if "weights" in inputs else x

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        if "gate" not in problem.inputs:
            return [BlockTensorCores(), BlockTiles()]
        methods = {**matrix_units(), "blocks": LocalBlocks()}
        return [*(GatedWeights(name, method) for name, method in methods.items()), BlockTiles()]

    def tags(self, problem: Problem) -> Sequence[str]:
        outputs = f"o{problem.output.shape[-1]}" * ("weights" in problem.inputs)
        window = ["gated"] if "gate" in problem.inputs else Window.of(problem).tags()
        return [f"m{hidden_channels(problem)}", outputs, *window]

    def kinship(self, problem: Problem) -> Any:
        stages = [name in problem.inputs for name in ("expand_weights", "weights")]
        return [problem.first_input.dtype.name, self.tags(problem)[2:], stages]

    def tolerance(self, problem: Problem) -> float:
        """Each stage adds its own rounding."""
        return 3 * super().tolerance(problem)

    def flops(self, problem: Problem) -> int:
        x, y, hidden = problem.first_input, problem.output, hidden_channels(problem)
        products = x.size * ("expand_weights" in problem.inputs) + y.size * ("weights" in problem.inputs)
        return 2 * hidden * (products + math.prod(y.shape[:-1]) * Window.of(problem).taps)

    def example(self, pick: Pick) -> dict[str, Any]:
        dtype, form = pick(FLOATS), pick((EXPAND, EXPAND, DEPTHWISE, "gate"))
        x = TensorSpec((pick((1, 2)), pick(EDGES[4:12]), pick(EDGES[4:]), pick((3, 8, 16, 24))), dtype)
        hidden, parts = pick((5, 32, 96)) if form == EXPAND else x.shape[-1], dict[str, Any]()

        def stage(outputs: int, size: int = 1, **params: Any) -> Problem:
            weights = TensorSpec((outputs, size, size, x.shape[-1] // params.get("groups", 1)), dtype)
            params.update(bias=pick((None, TensorSpec(outputs, pick((F32, dtype))))), layout="NHWC")
            return _CONV.problem(x, weights, activation=pick((None, "relu6", "silu")), **params)

        if form == EXPAND:
            x = parts.setdefault(EXPAND, stage(hidden)).output
        if form == "gate":
            parts["gate"] = TensorSpec((x.shape[0], 1, 1, hidden), pick((F32, F16)))
        else:
            window = {"stride": pick((1, 2, (2, 1))), "padding": pick(("same", 1, (0, 2, 1, 0)))}
            x = parts.setdefault(DEPTHWISE, stage(hidden, pick((3, 3, 5)), groups=hidden, **window)).output
        if form == EXPAND and pick((False, False, True)):
            return parts
        outputs = pick((7, 16, 24, 40))
        return {**parts, "project": stage(outputs, residual=pick((None, TensorSpec((*x.shape[:3], outputs), dtype))))}


def is_likely_faster(problem: Problem, device: DeviceInfo) -> bool:
    """Than the separate layers, where neither has been timed."""
    if pays_on_tensor_cores(problem, device):
        return True
    if knobs.lockstep(device):
        return "gate" in problem.inputs and dwarfs_its_weights(problem.output)
    hidden = math.prod(problem.first_input.shape[:-1]) * hidden_channels(problem) * F32.itemsize
    # In a persistent kernel each core keeps to its own part of the image, so their caches add up.
    return hidden > _CORE_CACHE_BYTES * (device.cores if device.has(Feature.PERSISTENT_KERNELS) else 1)


def dwarfs_its_weights(projected: TensorSpec) -> bool:
    _, height, width, outputs = projected.shape
    return height * width >= _PIXELS_FOR_EACH_OUTPUT * outputs


def _convolved(
    x: HostArray, weights: HostArray, epilogue: Epilogue, inputs: Mapping[str, HostArray], **params: Any
) -> HostArray:
    plain = _CONV.problem(TensorSpec(x.shape), TensorSpec(weights.shape), layout="NHWC", **params)
    operands = {name: inputs[name] for name in epilogue.operands}
    specs = {name: TensorSpec(array.shape, array.dtype) for name, array in operands.items()}
    problem = replace(plain, inputs={**plain.inputs, **specs}, epilogue=epilogue)
    return _CONV.reference(problem, {"x": np.asarray(x, F32), "weights": weights, **operands})
