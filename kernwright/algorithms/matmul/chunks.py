"""Operands for matrix units, which move to local memory as they are stored, 16 bytes at a time.

They are f16, f32, or words of 8-bit values. All but f16 must come in aligned chunks along the depth, since the units
can transpose nothing else.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kernwright.algorithms.matmul.blocks import Blocking, Feed
from kernwright.algorithms.matmul.form import Axes, Operand, Product
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.dialect import round_up
from kernwright.core.dtypes import F16
from kernwright.core.space import Config

#: The f16 elements in one chunk, and its size.
CHUNK, CHUNK_BYTES = 8, 16


def suits_units(product: Product) -> bool:
    return (product.left.view.dtype == F16 or product.dot is not None) and product.sizes[3] > 0


def chunk_of(product: Product) -> int:
    """The elements in one chunk."""
    return CHUNK_BYTES // product.left.view.itemsize


@contextlib.contextmanager
def chunked_blocking(steps: Steps, product: Product, config: Config) -> Iterator[Blocking]:
    """The blocks of a config. The copies that they need are added before, and the sum of a split product after."""
    chunk = chunk_of(product)
    left = _in_chunks(steps, product, product.left, product.rows)
    right = _in_chunks(steps, product, product.right, product.columns)
    depth = {**product.depth, product.depth_axis: round_up(product.depth[product.depth_axis], chunk)}
    with steps.split(replace(product, left=left, right=right, depth=depth), config["splits"], chunk) as part:
        sides = (
            (part.left, part.rows, config["rows"] * config["row_warps"]),
            (part.right, part.columns, config["columns"] * config["column_warps"]),
        )
        feeds = (Feed.of(part, *side, config["depth"], chunk) for side in sides)
        yield Blocking(
            part, *(replace(own, width=chunk, along_depth=own.along_depth or bool(part.dot)) for own in feeds)
        )


def lies_along_depth(product: Product, operand: Operand, side: Axes) -> bool:
    """Whether the chunks of an operand, or of its copy, lie along the depth."""
    if product.dot:
        return True
    feed = _in_one_chunk(product, operand, side)
    # Only a single axis can be padded to whole chunks without moving the positions that follow it.
    return feed.along_depth or (feed.width < feed.size and (len(side) > 1 or len(product.depth) > 1))


def has_whole_chunks(product: Product) -> bool:
    return len(product.depth) == 1 and product.sizes[3] % chunk_of(product) == 0


def with_right_along_depth(steps: Steps, product: Product) -> Product:
    """In lines of 128 bytes, by a copy if need be."""
    right = product.right
    if lies_along_depth(product, right, product.columns):
        return product
    axis = product.view_axis(right, product.depth_axis)[0]
    return replace(product, right=steps.chunked(right, axis, 8 * chunk_of(product)))


def _in_one_chunk(product: Product, operand: Operand, side: Axes) -> Feed:
    return Feed.of(product, operand, side, *[chunk_of(product)] * 3)


def _in_chunks(steps: Steps, product: Product, operand: Operand, side: Axes) -> Operand:
    """The operand, or a copy of it if it cannot be read in aligned chunks."""
    if product.dot or _in_one_chunk(product, operand, side).width == chunk_of(product):
        return operand
    axis = product.depth_axis if lies_along_depth(product, operand, side) else list(side)[-1]
    return steps.chunked(operand, product.view_axis(operand, axis)[0], chunk_of(product))
