"""One variant, for each way in which its tensors may lie in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device, DeviceArray, spec_of
from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.plan import Plan
from kernwright.core.problem import Problem
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.runtime.choice import Choice, choose
from kernwright.runtime.executor import Executor
from kernwright.runtime.overlap import check_distinct_elements
from kernwright.store.binaries import BinaryCache
from kernwright.store.home import cache_path

_LAYOUTS_KEPT = 64


class _Layout(NamedTuple):
    executor: Executor
    #: The bytes that each tensor spans, counted from its offset.
    spans: dict[str, range]


class Layouts:
    """Builds the chosen variant at once, and a sibling of it when a call brings other strides or another queue."""

    def __init__(self, problem: Problem, device: Device, choice: Choice) -> None:
        self._problem, self._device, self._choice = problem, device, choice
        self._binaries = BinaryCache(cache_path())
        self._by_plan = {(device, choice.plan.hash): Executor(device, choice.plan, self._binaries)}
        self._by_layout: dict[Any, _Layout] = {}

    def executor(self, device: Device, arrays: Sequence[DeviceArray]) -> Executor:
        """`arrays` are the inputs, then the output. A layout is checked the first time that it is seen."""
        key = (device, *[(a.shape, a.strides, a.dtype, a.offset % MAX_ALIGNMENT, a.queue) for a in arrays])
        executor, spans = self._by_layout.get(key) or self._add(key, device, arrays)
        for (name, span), array in zip(spans.items(), arrays, strict=True):
            if span and not device.contains(array, span):
                raise InvalidArgumentError(
                    f"{name} reaches beyond its buffer; expected room for bytes "
                    f"{array.offset + span.start} to {array.offset + span.stop}"
                )
        return executor

    def _add(self, key: Any, device: Device, arrays: Sequence[DeviceArray]) -> _Layout:
        specs = self._checked_specs(device, arrays)
        plan = self._plan(device, [*specs.values()])
        if len(self._by_layout) >= _LAYOUTS_KEPT:
            self._by_layout, self._by_plan = {}, {}
        executor = self._by_plan.get((device, plan.hash)) or Executor(device, plan, self._binaries)
        self._by_plan[device, plan.hash] = executor
        spans = {name: range(s.reach.start * s.itemsize, s.reach.stop * s.itemsize) for name, s in specs.items()}
        layout = _Layout(executor, spans)
        # An array without a queue does not say which context it is in, so it has to be checked each time.
        if all(array.queue is not None for array in arrays):
            self._by_layout[key] = layout
        return layout

    def _checked_specs(self, device: Device, arrays: Sequence[DeviceArray]) -> dict[str, TensorSpec]:
        described = {**self._problem.inputs, "out": self._problem.output}
        for (name, spec), array in zip(described.items(), arrays, strict=True):
            check_match(name, array, spec)
            if not device.holds(array):
                raise InvalidArgumentError(
                    f"{name} is on another device or context; expected all tensors in one context on {device.name}"
                )
        check_distinct_elements(arrays[-1])
        return {name: spec_of(name, array) for name, array in zip(described, arrays, strict=True)}

    def _plan(self, device: Device, specs: list[TensorSpec]) -> Plan:
        problem = self._problem
        suits = (
            met.strides == own.strides and met.alignment >= own.alignment
            for met, own in zip(specs, [*problem.inputs.values(), problem.output], strict=True)
        )
        if problem.op.takes_views and not all(suits):
            problem = replace(problem, inputs=dict(zip(problem.inputs, specs, strict=False)), output=specs[-1])
        if device.info != self._device.info:
            return choose(Variants(problem, device.info)).plan
        if problem is self._problem:
            return self._choice.plan
        variants = Variants(problem, device.info)
        return variants.plan(variants.nearest(self._choice.config) or variants.default)


def check_match(name: str, array: Any, spec: TensorSpec) -> None:
    if array.shape != spec.shape:
        raise invalid(f"the shape of {name}", array.shape, str(spec.shape))
    if array.dtype != spec.dtype:
        raise invalid(f"the dtype of {name}", array.dtype.name, spec.dtype.name)
