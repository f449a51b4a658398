"""The geometry of a window that slides over an image, as convolutions share it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import Problem
from kernwright.operators.common.arguments import Margins, Pair, margins, pair, pair_tag
from kernwright.operators.common.images import Image


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    dilation: Pair
    padding: Margins

    @staticmethod
    def parsed(image: Image, kernel: Pair, stride: Any, dilation: Any, padding: Any) -> "Window":
        window = Window(kernel, pair("stride", stride), pair("dilation", dilation), (0, 0, 0, 0))
        mode = padding.lower() if isinstance(padding, str) else None
        if mode == "same":
            window = window._replace(padding=(*window._same(image.h, 0), *window._same(image.w, 1)))
        elif mode != "valid":
            window = window._replace(padding=margins("padding", padding, also="'same', 'valid', "))
        return window

    @staticmethod
    def checked(image: Image, kernel: Pair, stride: Any, dilation: Any, padding: Any) -> "Window":
        """A window that also fits in the padded image."""
        window = Window.parsed(image, kernel, stride, dilation, padding)
        padded = window._padded(image)
        if any(
            size > 0 and room < window.span(axis)
            for axis, (size, room) in enumerate(zip(image[2:], padded, strict=True))
        ):
            spans = (window.span(0), window.span(1))
            raise invalid(
                "the size of the weights' kernel, with dilation,", spans, f"at most the padded size of x, {padded}"
            )
        return window

    @staticmethod
    def of(problem: Problem) -> "Window":
        return Window(*(problem.params[name] for name in Window._fields))

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def _same(self, size: int, axis: int) -> Pair:
        """TensorFlow's rule: an odd total puts the extra element at the end."""
        outputs = -(-size // self.stride[axis])
        total = max((outputs - 1) * self.stride[axis] + self.span(axis) - size, 0) if size else 0
        return total // 2, total - total // 2

    def _padded(self, image: Image) -> Pair:
        top, bottom, left, right = self.padding
        return image.h + top + bottom, image.w + left + right

    def output(self, image: Image, channels: int) -> Image:
        sizes = [(room - self.span(axis)) // self.stride[axis] + 1 for axis, room in enumerate(self._padded(image))]
        return Image(image.n, channels, max(sizes[0], 0), max(sizes[1], 0))

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def inputs(self, outputs: range, axis: int) -> list[int]:
        """The positions along an axis that some outputs read, counted from the first one's first tap."""
        taps = range(0, self.span(axis), self.dilation[axis])
        return sorted({output * self.stride[axis] + tap for output in outputs for tap in taps})

    def tags(self) -> list[str]:
        dilation = [pair_tag("d", self.dilation)] * (self.dilation != (1, 1))
        return ["k{}x{}".format(*self.kernel), pair_tag("s", self.stride), *dilation]

    def shifted_views(self, x: HostArray, output: Image, fill: float = 0) -> Iterator[tuple[int, int, HostArray]]:
        """For each tap, the NCHW values that it meets at every output position."""
        top, bottom, left, right = self.padding
        height, width = x.shape[2] + top + bottom, x.shape[3] + left + right
        if height * width > x.shape[2] * x.shape[3] + self.taps * output.h * output.w:
            yield from self._shifted_copies(x, output, fill)
            return
        padded = np.full_like(x, fill, shape=(*x.shape[:2], height, width))
        padded[:, :, top : top + x.shape[2], left : left + x.shape[3]] = x
        for row, column in np.ndindex(self.kernel):
            met = padded[:, :, row * self.dilation[0] :: self.stride[0], column * self.dilation[1] :: self.stride[1]]
            yield row, column, met[:, :, : output.h, : output.w]

    def _shifted_copies(self, x: HostArray, output: Image, fill: float) -> Iterator[tuple[int, int, HostArray]]:
        """For padding that is mostly stepped over, and might not fit in memory. A border of one stands for it."""
        bordered = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)

        def positions(tap: int, axis: int) -> HostArray:
            first = tap * self.dilation[axis] - self.padding[2 * axis]
            return np.clip(first + self.stride[axis] * np.arange(output[2 + axis]), -1, x.shape[2 + axis]) + 1

        for row, column in np.ndindex(self.kernel):
            yield row, column, bordered[:, :, positions(row, 0)[:, None], positions(column, 1)]
