"""Image tensors in either layout, and with or without a batch axis."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import DType, HostArray
from kernwright.core.epilogue import RESULT
from kernwright.core.errors import invalid
from kernwright.core.expression import evaluate
from kernwright.core.problem import Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import choice, require
from kernwright.operators.common.quantization import requantize

LAYOUTS = ("NCHW", "NHWC")
#: Extents at, below and above the edges of tiles and vectors, for examples.
EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 14, 15, 16, 17, 31, 32, 33)
_CHUNK_ELEMENTS = 2**18


class Image(NamedTuple):
    n: int
    c: int
    h: int
    w: int

    @staticmethod
    def of(spec: TensorSpec, layout: str) -> "Image":
        return Image(**dict(zip(layout.lower(), (1, *spec.shape)[-4:], strict=True)))

    def spec(self, layout: str, dtype: DType, rank: int = 4) -> TensorSpec:
        return TensorSpec([getattr(self, axis) for axis in layout.lower()][-rank:], dtype)


def checked_image(x: TensorSpec, layout: Any) -> tuple[Image, str]:
    """The extents of an operator's input, and its layout in normal form."""
    layout = choice("layout", layout, LAYOUTS)
    if require("x", x).ndim not in (3, 4):
        raise invalid("the shape of x", x.shape, f"rank 4 ({layout}), or rank 3 ({layout[1:]}) for a single image")
    return Image.of(x, layout), layout


def axes_of(problem: Problem) -> list[str]:
    return list(problem.params["layout"].lower())


def channel_axis(layout: str) -> int:
    """Counted from the end, so that it holds for a single image too."""
    return layout.index("C") - 4


def to_nchw(array: HostArray, layout: str) -> HostArray:
    batch = array if array.ndim == 4 else array[None]
    return batch if layout == "NCHW" else batch.transpose(0, 3, 1, 2)


def from_nchw(array: HostArray, problem: Problem) -> HostArray:
    ordered = array if problem.params["layout"] == "NCHW" else array.transpose(0, 2, 3, 1)
    return ordered.reshape(problem.output.shape)


def by_images(
    problem: Problem,
    compute: Callable[[slice], HostArray],
    inputs: Mapping[str, HostArray] | None = None,
    threads: bool = True,
) -> HostArray:
    """Puts a reference together from `compute(images)`, which gives NCHW values for a slice of the batch.

    It applies the epilogue, whose operands are among `inputs`. A few images at a time keep float64 temporaries in
    cache, and NumPy lets threads share the work. Work that goes to BLAS has threads of its own.
    """
    result = np.empty(problem.output.shape, np.float32 if problem.output.dtype.kind == "f" else problem.output.dtype)
    layout, epilogue = problem.params["layout"], problem.epilogue
    target = to_nchw(result, layout)
    operands = {
        name: to_nchw(np.broadcast_to(array, result.shape), layout)
        for name, array in epilogue.aligned(inputs or {}).items()
    }
    step = max(1, _CHUNK_ELEMENTS * len(target) // max(result.size, 1))

    def fill(start: int) -> None:
        images = slice(start, start + step)
        with np.errstate(all="ignore"):
            arrays = {RESULT: compute(images), **{name: array[images] for name, array in operands.items()}}
            [values] = evaluate([epilogue.expression], arrays)
            target[images] = requantize(values, epilogue.requantization) if epilogue.requantization else values

    with ThreadPoolExecutor(os.cpu_count() if threads else 1) as pool:
        list(pool.map(fill, range(0, len(target), step)))
    return result


def example_image(pick: Pick, dtype: Any, image: Image | None = None) -> dict[str, Any]:
    """The arguments `x` and `layout` of an example."""
    image = image or Image(pick((1, 2, 3)), pick(EDGES), pick(EDGES[:9]), pick(EDGES))
    layout = pick(LAYOUTS)
    return {"x": image.spec(layout, dtype, pick((4, 3)) if image.n == 1 else 4), "layout": layout}
