"""Many products that each have about one column and little depth, as the groups of a depthwise convolution do."""

import math
from dataclasses import replace

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.movement import Movement
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.grid import Grid
from kernwright.core.device_info import DeviceInfo
from kernwright.core.problem import OUTPUT
from kernwright.core.space import Config, Space


class BatchLanes(Method):
    """A work-item sums `rows` vectors that lie `along` any axis, a batch axis too, and follow each other `down` a row
    axis. Both operands must have these axes under the product's names, or lack them.
    """

    def __init__(self, along: str, down: str) -> None:
        super().__init__()
        self._along, self._down = along, down

    def space(self, product: Product, device: DeviceInfo) -> Space | None:
        target = product.outputs[OUTPUT]
        if product.sizes[3] == 0:
            return None
        width = knobs.preferred_width(device, product.left.view, self._along)
        if knobs.lockstep(device):
            width = min(width, knobs.aligned_width(target, self._along))
        vectors = math.prod(product.sizes[:3]) // width
        rows = knobs.affordable(device, 4, vectors)
        space = {
            "vector_width": knobs.vector_widths(device, target.axes[self._along].extent),
            "rows": [count for count in (1, 2, 4, 8) if count <= product.rows[self._down]],
            "local_size": knobs.local_sizes(device),
        }
        guess = {"vector_width": width, "rows": rows, "local_size": knobs.preferred_local_size(device, vectors // rows)}
        return Space(space, guess, lambda config: config["rows"] * config["vector_width"] <= 64)

    def add(self, steps: Steps, product: Product, config: Config) -> None:
        lanes, target = Lanes(self._along, config["vector_width"]), product.outputs[OUTPUT]
        if lanes.width > 1 and self._along in product.right.view.axes:
            product = replace(product, right=self._contiguous(steps, product.right))
        # Neighbouring work-items store to neighbouring memory.
        order = sorted(target.axes, key=lambda name: -abs(target.axes[name].stride))
        tile = {self._down: config["rows"], self._along: lanes.width}
        grid = Grid({name: target.axes[name].extent for name in order}, tile, (self._along,))
        context = {"product": product, "lanes": lanes, "down": self._down, "rows": range(config["rows"])}
        tiling = Tiling("matmul/batch_lanes.jinja", product.views, grid, lanes.width, context)
        steps.run("", tiling, config["local_size"], product.epilogue)

    def _contiguous(self, steps: Steps, operand: Operand) -> Operand:
        """The operand, or a copy in which the lanes are neighbours."""
        view = operand.view
        if view.axes[self._along].stride == 1:
            return operand
        axes = {name: view.axes[name].extent for name in sorted(view.axes, key=lambda name: name == self._along)}
        copy = steps.temporary(f"{view.name}_by_lane", axes, view.dtype, view)
        steps.move(Movement(view.as_bits(), copy.as_bits(), axes, {}))
        return replace(operand, view=copy)
