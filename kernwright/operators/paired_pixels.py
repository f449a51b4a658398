"""A convolution of an image with up to four channels, as a network's first is, for matrix units.

Those read chunks of eight values. Padding each pixel to eight would waste most of the work, so a chunk is two pixels of
four channels. The image and the weights are first copied into such pairs.
"""

import math
from dataclasses import replace

from kernwright.algorithms.matmul.form import Axes, Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.movement import Movement
from kernwright.codegen.access import Point
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Plan
from kernwright.core.problem import Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.windows import Window

_PAIR = {"pixel": 2, "c": 4}
_LANES = math.prod(_PAIR.values())


def has_few_channels(problem: Problem) -> bool:
    window, few = Window.of(problem), problem.inputs["weights"].shape[-1] <= _PAIR["c"]
    return few and problem.params["groups"] == 1 and window.kernel[1] > 1 and window.dilation[1] == 1


class PairedPixels(Algorithm):
    """`product` is the convolution's own, of pixels by output channels."""

    def __init__(self, name: str, method: Method, product: Product) -> None:
        self.name, self._method, self._product = f"paired_{name}", method, product

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        dtype = problem.first_input.dtype
        views = (View.of("", TensorSpec(axes.values(), dtype), list(axes)) for axes in self._axes(problem))
        return self._method.space(self._of_pairs(problem, *views), device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, window = Steps(problem, device), Window.of(problem)
        sources = (self._product.left.view, self._product.right.view)
        image, weights = (
            steps.temporary(f"{source.name}_pairs", axes, source.dtype, source)
            for source, axes in zip(sources, self._axes(problem), strict=True)
        )
        steps.move(_pairing(sources[0], image, "w", _spacing(window), -window.padding[2]))
        steps.move(_pairing(sources[1], weights, "kx", 2, 0))
        self._method.add(steps, self._of_pairs(problem, image, weights), config)
        return steps.plan()

    def _axes(self, problem: Problem) -> tuple[Axes, Axes]:
        """Of the two copies. The image's has its padding on the left and the right."""
        window, image, weights = Window.of(problem), self._product.left.view.extents, self._product.right.view.extents
        pairs = ceil_div(window.kernel[1], 2)
        last_start = (self._product.rows["w"] - 1) * window.stride[1] + 2 * (pairs - 1)
        return (
            {"n": image["n"], "h": image["h"], "pair": last_start // _spacing(window) + 1, "lane": _LANES},
            {"o": weights["o"], "ky": weights["ky"], "pair": pairs, "lane": _LANES},
        )

    def _of_pairs(self, problem: Problem, image: View, weights: View) -> Product:
        window = Window.of(problem)
        spacing = _spacing(window)

        def in_image(at: Point) -> Point:
            row = at["h"] * window.stride[0] + at["ky"] * window.dilation[0] - window.padding[0]
            pair = at["w"] * (window.stride[1] // spacing) + at["pair"] * (2 // spacing)
            return {"n": at["n"], "h": row, "pair": pair, "lane": at["lane"]}

        depth = {name: extent for name, extent in weights.extents.items() if name != "o"}
        return replace(self._product, left=Operand(image, in_image), right=Operand(weights), depth=depth)


def _spacing(window: Window) -> int:
    """From the first pixel of one pair to that of the next. With an odd stride, a window may start at any pixel."""
    return math.gcd(window.stride[1], 2)


def _pairing(source: View, pairs: View, axis: str, spacing: int, start: int) -> Movement:
    target = pairs.split("lane", **_PAIR)
    axes = {name: extent for name, extent in target.extents.items() if name not in _PAIR}

    def in_source(at: Point) -> Point:
        return {**at, axis: at["pair"] * spacing + at["pixel"] + start}

    return Movement(source.as_bits(), target.as_bits(), axes, _PAIR, in_source)
