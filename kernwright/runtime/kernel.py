"""A prepared kernel: it checks what it is given, and enqueues."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernwright.algorithms.variants import Variants
from kernwright.backends.device import Device, DeviceArray, spec_of
from kernwright.backends.discovery import is_device_array
from kernwright.core.errors import InvalidArgumentError, RefusedError, invalid
from kernwright.core.problem import UNREAD, Problem
from kernwright.core.space import Config
from kernwright.core.tensor import TensorSpec
from kernwright.operators.copy import Copy
from kernwright.runtime.binding import Binding, Packing
from kernwright.runtime.choice import Origin, choose
from kernwright.runtime.constant import Constant, holder_of, resident, stays_put
from kernwright.runtime.executor import Executor
from kernwright.runtime.host import call_from_host
from kernwright.runtime.identity import IdentityCache
from kernwright.runtime.layouts import Layouts
from kernwright.runtime.overlap import check_device_overlap
from kernwright.runtime.per_device import PerDevice

_COPIERS_KEPT = 64
_copiers: PerDevice[Callable[[TensorSpec], "Kernel"]] = PerDevice()


class Kernel:
    """One variant of one problem. Call it with the operator's tensors, and `out` if you have one.

    Tensors on another queue, or views other than those that were described, get a sibling of the same variant.
    """

    def __init__(self, problem: Problem, device: Device, config: Config | None = None, strict: bool = False) -> None:
        choice = choose(Variants(problem, device.info), config, strict)
        self.problem, self.device = problem, device
        self._fresh_output = TensorSpec(problem.output.shape, problem.output.dtype)
        self._layouts = Layouts(problem, device, choice, fixed=strict or config is not None)
        self._describe_choice()
        self._bindings: IdentityCache[Binding] = IdentityCache()
        self._packings: PerDevice[IdentityCache[Packing]] = PerDevice()

    def _describe_choice(self) -> None:
        choice = self._layouts.choice
        self.config: Config = dict(choice.config)
        self.origin: Origin = choice.origin
        self.sources: dict[str, str] = choice.plan.sources
        self._plan = choice.plan

    def __repr__(self) -> str:
        return f"<Kernel {self.problem.config_id} on {self.device.name}, {self.origin}: {self.config}>"

    def __call__(self, /, *tensors: Any, out: Any = None, **named: Any) -> Any:
        # Device arrays that have been here together before need no checking. This is the path that loops take.
        key: tuple[Any, ...] = (id(out), *map(id, tensors))
        if named:
            key += (*named, *map(id, named.values()))
        if known := self._bindings.get(key):
            return known[0].enqueue(out)

        given = self._inputs(tensors, named)
        device = holder_of([*given.items(), ("out", out)]) or self.device
        if not (any(map(is_device_array, given.values())) if out is None else is_device_array(out)):
            return call_from_host(self.problem, device, given, out, functools.partial(self._enqueue, device, given))
        arrays = [resident(name, tensor, device) for name, tensor in given.items()]
        arrays.append(device.allocate_result(self._fresh_output) if out is None else out)
        binding = self._enqueue(device, given, arrays, may_overlap=out is not None)
        passed = (*tensors, *named.values(), out)
        if binding and all(map(stays_put, passed)):
            self._bindings.keep(key, binding, passed)
        return arrays[-1]

    def _inputs(self, tensors: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """The tensors that the problem reads, by name and in its order."""
        problem, names = self.problem, self.problem.op.tensors or tuple(self.problem.inputs)
        given = dict(zip(names, tensors, strict=False))
        if len(tensors) > len(names) or any(name in given or name not in names for name in named):
            passed = f"{len(tensors)} by position" + "".join(f", {name}" for name in named)
            raise InvalidArgumentError(
                f"the kernel takes the tensors {', '.join(names)} and out; it was given {passed}"
            )
        given.update(named)
        for name in names:
            if given.get(name) is None and name in problem.inputs:
                raise invalid(
                    name, None, f"a tensor of shape {problem.inputs[name].shape}, as the kernel was prepared for"
                )
            if (
                given.get(name) is not None
                and name not in problem.inputs
                and name not in problem.params.get(UNREAD, ())
            ):
                raise InvalidArgumentError(f"{name} is given; expected None, as the kernel was prepared without it")
        return {name: given[name] for name in problem.inputs}

    def _enqueue(
        self, device: Device, given: Mapping[str, Any], arrays: list[Any], may_overlap: bool = False
    ) -> Binding | None:
        """Runs on device arrays, the output last, and returns what would run it again, unless copies were needed."""
        executor = self._layouts.executor(device, arrays)
        if may_overlap:
            check_device_overlap(self.problem, device, arrays)
        if not self.problem.op.takes_views and not all(map(_is_whole, arrays)):
            self._enqueue_on_copies(device, given, arrays)
            return None
        binding = Binding(executor, arrays[:-1], self._fresh_output, self._packing(executor, given))
        try:
            binding.enqueue(arrays[-1])
        except RefusedError as error:
            self._layouts.step_down(executor, error)
            self._describe_choice()
            return self._enqueue(device, given, arrays)
        return binding

    def _enqueue_on_copies(self, device: Device, given: Mapping[str, Any], arrays: list[Any]) -> None:
        whole = [
            array if _is_whole(array) else device.allocate(TensorSpec(array.shape, array.dtype)) for array in arrays
        ]
        for array, stand_in in zip(arrays[:-1], whole, strict=False):
            if stand_in is not array:
                _copier(device, spec_of("a view", array))(array, out=stand_in)
        self._enqueue(device, given, whole)
        if whole[-1] is not arrays[-1]:
            _copier(device, spec_of("out", whole[-1]))(whole[-1], out=arrays[-1])

    def _packing(self, executor: Executor, given: Mapping[str, Any]) -> Packing | None:
        """None where a plain tensor stands in a constant's place: it may have changed, so each call packs it."""
        constants = [given[name] for name in self.problem.constants]
        if not constants or not all(isinstance(tensor, Constant) for tensor in constants):
            return None
        key = (executor, *map(id, constants))
        with executor.lock:
            packings = self._packings.setdefault(executor.device, IdentityCache())
            if known := packings.get(key):
                return known[0]
            packings.keep(key, packing := Packing(executor), constants)
        return packing


def _is_whole(array: DeviceArray) -> bool:
    return array.offset == 0 and spec_of("a tensor", array).is_dense


def _copier(device: Device, spec: TensorSpec) -> Kernel:
    if device not in _copiers:
        _copiers[device] = functools.lru_cache(_COPIERS_KEPT)(
            lambda own: Kernel(Copy().problem(own), device, config={})
        )
    return _copiers[device](spec)
