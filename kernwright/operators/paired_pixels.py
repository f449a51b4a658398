"""A convolution of an image with up to four channels, as a network's first is, for matrix units.

Those read chunks of 16 bytes. Padding each pixel to a chunk would waste most of the work, so a chunk is two pixels of
four f16 channels, or four pixels of 8-bit ones. The image and the weights are first copied into such "pairs".
"""

import math
from dataclasses import replace

from kernwright.algorithms.matmul.chunks import CHUNK_BYTES
from kernwright.algorithms.matmul.form import Axes, Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.movement import Movement
from kernwright.codegen.access import Point
from kernwright.codegen.dialect import ceil_div
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import DType
from kernwright.core.problem import Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.windows import Window

_CHANNELS = 4


def has_few_channels(problem: Problem) -> bool:
    window, few = Window.of(problem), problem.inputs["weights"].shape[-1] <= _CHANNELS
    return few and problem.params["groups"] == 1 and window.kernel[1] > 1 and window.dilation[1] == 1


class PairedPixels(Method):
    """Runs another method on the copies. It takes the convolution's own product, of pixels by output channels."""

    def __init__(self, method: Method, window: Window) -> None:
        super().__init__()
        self._method, self._window = method, window

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        return self._method.space(self._of_pairs(product), device)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        paired, pair = self._of_pairs(product), _pair(product)
        for source, copy, axis, spacing, start in (
            (product.left.view, paired.left.view, "w", self._spacing(product), -self._window.padding[2]),
            (product.right.view, paired.right.view, "kx", pair["pixel"], 0),
        ):
            steps.temporary(copy.name, *_as_stored(copy.extents, source), source)
            steps.move(_pairing(source, copy, pair, axis, spacing, start))
        self._method.add(steps, paired, config)

    def _spacing(self, product: Product) -> int:
        """From the first pixel of one pair to that of the next. With an odd stride, a window may start at any pixel."""
        return math.gcd(self._window.stride[1], _pair(product)["pixel"])

    def _of_pairs(self, product: Product) -> Product:
        """The image's copy has its padding on the left and the right."""
        window, spacing, pixels = self._window, self._spacing(product), _pair(product)["pixel"]
        image, weights = product.left.view, product.right.view
        depth = {"ky": window.kernel[0], "pair": ceil_div(window.kernel[1], pixels)}
        depth["lane"] = math.prod(_pair(product).values())
        last_start = (product.rows["w"] - 1) * window.stride[1] + pixels * (depth["pair"] - 1)
        rows = {name: image.extents[name] for name in "nh"}

        def in_image(at: Point) -> Point:
            row = at["h"] * window.stride[0] + at["ky"] * window.dilation[0] - window.padding[0]
            pair = at["w"] * (window.stride[1] // spacing) + at["pair"] * (pixels // spacing)
            return {"n": at["n"], "h": row, "pair": pair, "lane": at["lane"]}

        left = Operand(_copy_of(image, {**rows, "pair": last_start // spacing + 1, "lane": depth["lane"]}), in_image)
        right = Operand(_copy_of(weights, {"o": weights.extents["o"], **depth}))
        return replace(product, left=left, right=right, depth=depth)


def _pair(product: Product) -> Axes:
    """The elements of a chunk. A word holds all of a pixel's 8-bit channels."""
    return {"pixel": 4, "c": 1} if product.dot else {"pixel": 2, "c": _CHANNELS}


def _as_stored(axes: Axes, source: View) -> tuple[Axes, DType]:
    return (axes, source.dtype) if source.packs is None else ({**axes, "lane": CHUNK_BYTES}, source.packs)


def _copy_of(source: View, axes: Axes) -> View:
    stored, dtype = _as_stored(axes, source)
    view = View.of(f"{source.name}_pairs", TensorSpec(stored.values(), dtype), list(stored))
    return view if source.packs is None else replace(view.in_words("lane"), zero=source.zero)


def _pairing(source: View, pairs: View, pair: Axes, axis: str, spacing: int, start: int) -> Movement:
    target = pairs.split("lane", **pair)
    axes = {name: extent for name, extent in target.extents.items() if name not in pair}

    def in_source(at: Point) -> Point:
        return {**at, axis: at["pair"] * spacing + at["pixel"] + start}

    return Movement(source.as_bits(), target.as_bits(), axes, pair, in_source)
