"""One variant, for each way in which its tensors may lie in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device, DeviceArray, spec_of
from kernwright.core.errors import InvalidArgumentError, RefusedError, invalid
from kernwright.core.problem import Problem
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.runtime.choice import Choice, choose, is_refused, legal_plan, refuse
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

    def __init__(self, problem: Problem, device: Device, choice: Choice, fixed: bool) -> None:
        """Unless the choice is `fixed`, another takes its place when the driver refuses it."""
        self._problem, self._device, self._fixed = problem, device, fixed or not problem.op.built_in
        self._binaries = BinaryCache(cache_path())
        self._by_plan: dict[tuple[Device, str], Executor] = {}
        self._by_layout: dict[Any, _Layout] = {}
        self.choice, _ = self._built(problem, device, choice)

    def step_down(self, executor: Executor, error: RefusedError) -> None:
        """Gives up a variant that was built, and then refused at its launch. Raises if there is no other."""
        if self._fixed:
            raise error
        problem, device = self._problem, self._device
        refuse(problem, self.choice._replace(plan=executor.plan), executor.device.info, error)
        self._by_layout = {}
        if is_refused(self.choice.plan, device.info):
            self.choice, _ = self._built(problem, device, choose(Variants(problem, device.info)))

    def _built(self, problem: Problem, device: Device, choice: Choice) -> tuple[Choice, Executor]:
        while True:
            key = device, choice.plan.hash
            try:
                self._by_plan[key] = self._by_plan.get(key) or Executor(device, choice.plan, self._binaries)
                return choice, self._by_plan[key]
            except RefusedError as error:
                if self._fixed:
                    raise
                refuse(problem, choice, device.info, error)
            choice = choose(Variants(problem, device.info))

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
        if len(self._by_layout) >= _LAYOUTS_KEPT:
            self._by_layout, self._by_plan = {}, {}
        problem = self._problem_for([*specs.values()])
        _, executor = self._built(problem, device, self._sibling(problem, device))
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

    def _problem_for(self, specs: list[TensorSpec]) -> Problem:
        problem = self._problem
        suits = (
            met.strides == own.strides and met.alignment >= own.alignment
            for met, own in zip(specs, [*problem.inputs.values(), problem.output], strict=True)
        )
        if problem.op.takes_views and not all(suits):
            return replace(problem, inputs=dict(zip(problem.inputs, specs, strict=False)), output=specs[-1])
        return problem

    def _sibling(self, problem: Problem, device: Device) -> Choice:
        """The nearest to the chosen variant."""
        if device.info == self._device.info and problem is self._problem:
            return self.choice
        variants = Variants(problem, device.info)
        config = variants.nearest(self.choice.config) if device.info == self._device.info else None
        plan = legal_plan(variants, config)
        if config is None or plan is None or is_refused(plan, device.info):
            return choose(variants)
        return Choice(config, plan, self.choice.origin)


def check_match(name: str, array: Any, spec: TensorSpec) -> None:
    if array.shape != spec.shape:
        raise invalid(f"the shape of {name}", array.shape, str(spec.shape))
    if array.dtype != spec.dtype:
        raise invalid(f"the dtype of {name}", array.dtype.name, spec.dtype.name)
