"""Networks with equal weights keep one copy of them, plain or packed."""

from dataclasses import replace

import numpy as np
import pytest

from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.plan import Buffer, Plan
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.network_executor import NetworkExecutor

SPEC = TensorSpec(8, "f32")
VALUES = np.arange(8, dtype=np.float32)


def doubling(device, source, target, once=False):
    views = {name: View.of(name, SPEC, "i") for name in "xy"}
    launch = Tiling("ops/probe.jinja", views, Grid({"i": 8}), 1).launch("twice", device.info, 1)
    arguments = tuple(replace(own, buffer={"x": source, "y": target}[own.buffer]) for own in launch.arguments)
    return replace(launch, arguments=arguments, once=once)


def network(device, shared, values=VALUES, steps=2, prefix=""):
    """Doubles its weights `steps` times to pack them, and once more in each run. Gives the executor and its result."""
    names = [f"{prefix}w", *(f"{prefix}packed{step}" for step in range(steps)), "y"]
    roles = ["weights", *["prepared"] * steps, "output"]
    launches = [doubling(device, names[at], names[at + 1], once=at < steps) for at in range(steps + 1)]
    plan = Plan(tuple(Buffer(name, role, SPEC) for name, role in zip(names, roles, strict=True)), tuple(launches))
    executor, y = NetworkExecutor(device, plan, {names[0]: values}, shared=shared), device.empty([8])
    executor.run([y])
    return executor, y.get().tolist()


@pytest.mark.parametrize("steps", [0, 2])
def test_what_is_found_is_neither_uploaded_nor_packed(device, monkeypatch, steps):
    shared = {}
    first, _ = network(device, shared, steps=steps)
    monkeypatch.setattr(device, "upload", None)
    second, result = network(device, shared, VALUES.copy(), steps, prefix="other_")
    assert result == (VALUES * 2 ** (steps + 1)).tolist()
    assert len(second.plan.launches) == len(shared) == 1
    assert [*map(id, first.own.values())] == [*map(id, second.own.values())] == [*map(id, shared.values())]


def test_other_values_or_another_packing_are_not_mistaken_for_it(device):
    shared = {}
    for values, steps in [(VALUES, 2), (VALUES + 1, 2), (VALUES, 1), (VALUES, 0), (VALUES, 3)]:
        assert network(device, shared, values, steps)[1] == (values * 2 ** (steps + 1)).tolist()
    assert len(shared) == 5
