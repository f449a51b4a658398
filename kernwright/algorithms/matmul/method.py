"""Ways to compute a Product. An operator makes algorithms of them by saying what its product is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from kernwright.algorithms.matmul.form import Product
from kernwright.algorithms.matmul.steps import Steps
from kernwright.core.device_info import DeviceInfo
from kernwright.core.plan import Plan
from kernwright.core.problem import Algorithm, Problem
from kernwright.core.space import Config, Space

# Split parts are kept in memory, which only pays for outputs too small to keep the device busy.
MOST_PARTIAL_BYTES = 64 << 20
_GREATEST_DOUBT = 2.0


class Method(ABC):
    """`pack` names the operands, "left" or "right", to copy into panels first. Their axes must be the product's own."""

    def __init__(self, pack: tuple[str, ...] = ()) -> None:
        self.pack = pack

    @abstractmethod
    def space(self, product: Product, device: DeviceInfo) -> Space | None: ...

    @abstractmethod
    def add(self, steps: Steps, product: Product, config: Config) -> None: ...

    def packed(self, steps: Steps, product: Product, height: int, width: int) -> Product:
        if "left" in self.pack:
            product = replace(product, left=steps.packed(product, product.left, product.row_axis, height))
        if "right" in self.pack:
            product = replace(product, right=steps.packed(product, product.right, product.column_axis, width))
        return product


class ByMethod(Algorithm):
    def __init__(self, name: str, method: Method, product: Product) -> None:
        self.name, self._method, self._product = name, method, product

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        return self._method.space(self._product, device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps = Steps(problem, device)
        self._method.add(steps, self._product, config)
        return steps.plan()


def split_counts(product: Product, smallest_part: int) -> list[int]:
    batches, m, n, k = product.sizes
    most = min(product.depth[product.depth_axis] // 8, k // smallest_part, MOST_PARTIAL_BYTES // (4 * batches * m * n))
    return [1, *(count for count in (2, 3, 4, 6, 8, 16, 32, 64, 128, 256) if count <= most)]


def by_cost(knobs: dict[str, list[int]], cost: Callable[[Config], float | None], slack: float) -> Space | None:
    """A cost model's favourite is the guess, and what costs over `slack` times as much is doubted. None is illegal."""
    costs = {tuple(config.values()): estimate for config in Space(knobs, {}) if (estimate := cost(config)) is not None}
    if not costs:
        return None
    best = min(costs, key=costs.__getitem__)

    def doubt(config: Config) -> float:
        estimate = costs[tuple(map(config.get, knobs))]
        return 0.0 if estimate <= slack * costs[best] else min(math.log2(estimate / costs[best]), _GREATEST_DOUBT)

    return Space(knobs, dict(zip(knobs, best, strict=True)), lambda own: tuple(map(own.get, knobs)) in costs, doubt)
