"""Several products in one plan, all by one method and under one config."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kernwright.algorithms.matmul.form import Axes, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.movement import Movement
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Plan
from kernwright.core.problem import Algorithm, Problem
from kernwright.core.space import Config, Space


class SeriesSteps(Steps):
    """Keeps the names of each part's kernels and buffers apart. A copy that several parts ask for is made once."""

    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        super().__init__(problem, device)
        self._op, self._suffix = problem.op, ""
        self._copies: dict[str, View] = {}
        self._made: set[str] = set()

    def begin(self, part: str) -> None:
        """Kernels take their names from the operator's, so the part gets an operator with a longer one."""
        op, self._suffix = copy.copy(self._op), f"_{part}"
        op.name += self._suffix
        self.problem = replace(self.problem, op=op)

    def temporary(self, name: str, axes: Axes, dtype: Any, source: View | None = None) -> View:
        if source is None:
            return super().temporary(name + self._suffix, axes, dtype)
        key = repr((name, axes, source))
        if key not in self._copies:
            self._copies[key] = super().temporary(name + self._suffix, axes, dtype, source)
        return self._copies[key]

    def run(self, stage: str, tiling: Tiling, local_size: int | None = None, epilogue: Epilogue | None = None) -> None:
        super().run(stage.removesuffix(self._suffix), tiling, local_size, epilogue)

    def move(self, movement: Movement) -> None:
        if movement.target.name not in self._made:
            self._made.add(movement.target.name)
            super().move(movement)


class ProductSeries(Algorithm):
    """The knobs are those of the largest product. Each of the others takes the nearest config that is legal for it."""

    def __init__(self, name: str, method: Method, products: Sequence[Product]) -> None:
        self.name, self._method, self._products = name, method, products
        self._spaces: dict[tuple[int, DeviceInfo], Space | None] = {}

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        work = [math.prod(product.sizes) for product in self._products]
        return self._space(work.index(max(work)), device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps = SeriesSteps(problem, device)
        for number in range(len(self._products)):
            if len(self._products) > 1:
                steps.begin(f"part{number}")
            self.add(steps, number, config)
        return steps.plan()

    def add(self, steps: Steps, number: int, config: Config) -> None:
        """Plain register tiles take a product that the method cannot, such as one without depth."""
        product, method, space = self._products[number], self._method, self._space(number, steps.device)
        own = space.nearest(config) if space else None
        if own is None:
            method = RegisterTiles()
            space = method.space(product, steps.device)
            own = space.nearest() if space else None
        assert own is not None
        method.add(steps, product, own)

    def _space(self, number: int, device: DeviceInfo) -> Space | None:
        if (number, device) not in self._spaces:
            self._spaces[number, device] = self._method.space(self._products[number], device)
        return self._spaces[number, device]
