"""A gated 1x1 convolution as a plain product for each image, whose weights have been scaled by that image's gate.

An image has more pixels than the weights have rows, so this scales fewer values, and the matrix units can read both
operands as they are.
"""

from dataclasses import replace

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.access import Lanes
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View, merge_where_possible
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec


def gated_product(problem: Problem) -> Product:
    (images, *_, channels), outputs = problem.first_input.shape, problem.output.shape[-1]
    weights = View.of("gated_weights", TensorSpec((images, outputs, channels), problem.first_input.dtype), "noc")
    views = {"x": View.of("x", problem.first_input, "nhwc"), **output_views(problem, "nhwo")}
    views = dict(merge_where_possible(views, "hw", "w") or views)
    image = Operand(views.pop("x"))
    pixels = {name: extent for name, extent in views[OUTPUT].extents.items() if name in "hw"}
    return Product(
        {"n": images}, pixels, {"o": outputs}, {"c": channels}, image, Operand(weights), views, problem.epilogue
    )


class GatedWeights(Algorithm):
    def __init__(self, name: str, method: Method) -> None:
        self.name, self._method = f"gated_{name}", method

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        return self._method.space(gated_product(problem), device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, product = Steps(problem, device), gated_product(problem)
        scaled = steps.temporary(product.right.view.name, product.right.view.extents, product.right.view.dtype)
        lanes = Lanes("c", knobs.preferred_width(device, scaled, "c"))
        views = {
            "weights": View.of("weights", problem.inputs["weights"], "ohwc"),
            "gate": View.of("gate", problem.inputs["gate"], "nhwc").broadcast(),
            OUTPUT: scaled,
        }
        grid = Grid(scaled.extents, {"c": lanes.width}, ("c",))
        steps.run("gate", Tiling("matmul/gate.jinja", views, grid, lanes.width, {"lanes": lanes}))
        self._method.add(steps, replace(product, right=Operand(scaled)), config)
        return steps.plan()
