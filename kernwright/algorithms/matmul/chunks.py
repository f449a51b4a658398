"""f16 operands for matrix units, which move to local memory as they are stored, 16 bytes at a time."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kernwright.algorithms.matmul.blocks import Blocking, Feed
from kernwright.algorithms.matmul.form import Axes, Operand, Product
from kernwright.algorithms.matmul.steps import Steps
from kernwright.codegen.dialect import round_up
from kernwright.core.space import Config

#: The elements in one chunk, and its size.
CHUNK, CHUNK_BYTES = 8, 16


@contextlib.contextmanager
def chunked_blocking(steps: Steps, product: Product, config: Config) -> Iterator[Blocking]:
    """The blocks of a config. The copies that they need are added before, and the sum of a split product after."""
    left = _in_chunks(steps, product, product.left, product.rows)
    right = _in_chunks(steps, product, product.right, product.columns)
    depth = {**product.depth, product.depth_axis: round_up(product.depth[product.depth_axis], CHUNK)}
    with steps.split(replace(product, left=left, right=right, depth=depth), config["splits"], CHUNK) as part:
        sides = (
            (part.left, part.rows, config["rows"] * config["row_warps"]),
            (part.right, part.columns, config["columns"] * config["column_warps"]),
        )
        yield Blocking(part, *(replace(Feed.of(part, *side, config["depth"], CHUNK), width=CHUNK) for side in sides))


def lies_along_depth(product: Product, operand: Operand, side: Axes) -> bool:
    """Whether the chunks of an operand, or of its copy, lie along the depth."""
    feed = Feed.of(product, operand, side, CHUNK, CHUNK, CHUNK)
    # Only a single axis can be padded to whole chunks without moving the positions that follow it.
    return feed.along_depth or (feed.width < CHUNK and (len(side) > 1 or len(product.depth) > 1))


def _in_chunks(steps: Steps, product: Product, operand: Operand, side: Axes) -> Operand:
    """The operand, or a copy of it if it cannot be read in aligned chunks."""
    if Feed.of(product, operand, side, CHUNK, CHUNK, CHUNK).width == CHUNK:
        return operand
    axis = product.depth_axis if lies_along_depth(product, operand, side) else list(side)[-1]
    return steps.chunked(operand, product.view_axis(operand, axis)[0], CHUNK)
