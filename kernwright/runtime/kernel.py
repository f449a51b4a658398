"""A prepared kernel: it checks what it is given, and enqueues."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernwright.core.dtypes import HostArray
from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.plan import Plan
from kernwright.core.problem import UNREAD, Problem
from kernwright.core.space import Config
from kernwright.core.tensor import MAX_ALIGNMENT, TensorSpec
from kernwright.operators.copy import Copy
from kernwright.operators.variants import Variants
from kernwright.runtime.backend import Device, DeviceArray, host_array, spec_of
from kernwright.runtime.binaries import BinaryCache
from kernwright.runtime.choice import Origin, choose
from kernwright.runtime.constant import Constant
from kernwright.runtime.devices import device_of, is_device_array
from kernwright.runtime.executor import Executor
from kernwright.runtime.home import cache_path
from kernwright.runtime.overlap import check_device_overlap, check_distinct_elements, check_host_overlap

_VARIANTS_KEPT = 64


class _Call(NamedTuple):
    """The call whose arguments an executor's kernels still hold. It keeps none of the caller's memory alive."""

    executor: Executor
    tensors: list[Any]
    out: weakref.ref[Any]
    #: Which of the tensors are device arrays, whose pending work comes first.
    watched: list[int]
    prepared: bool


class Kernel:
    """One variant of one problem. Call it with the operator's tensors, and `out` if you have one.

    Tensors on another queue, or views other than those that were described, get a sibling of the same variant.
    """

    def __init__(self, problem: Problem, device: Device, config: Config | None = None, strict: bool = False) -> None:
        choice = choose(Variants(problem, device.info), config, strict)
        self.problem, self.device = problem, device
        self.config: Config = choice.config
        self.origin: Origin = choice.origin
        self.sources: dict[str, str] = choice.plan.sources
        self._plan = choice.plan
        self._fresh_output = TensorSpec(problem.output.shape, problem.output.dtype)
        self._binaries = BinaryCache(cache_path())
        self._executors = {(device, choice.plan.hash): Executor(device, choice.plan, self._binaries)}
        self._by_layout: dict[Any, Executor] = {}
        self._packed: dict[Any, dict[str, DeviceArray]] = {}
        self._last: _Call | None = None

    def __repr__(self) -> str:
        return f"<Kernel {self.problem.config_id} on {self.device.name}, {self.origin}: {self.config}>"

    def __call__(self, *tensors: Any, out: Any = None, **named: Any) -> Any:
        # The same arrays as last time need neither checking nor binding. This is the path that loops take.
        last = self._last
        if last is not None and out is not None and last.out() is out and not named:
            executor, known, _, watched, prepared = last
            if len(tensors) == len(known):
                for tensor, reference in zip(tensors, known):  # noqa: B905 (strict costs time, and lengths are equal)
                    if tensor is not reference() or (tensor is None and reference is not _left_out):
                        break
                else:
                    with executor.lock:
                        if self._last is last:
                            executor.enqueue([*map(tensors.__getitem__, watched), out], prepared)
                            return out
        return self._call(tensors, named, out)

    def _call(self, tensors: Sequence[Any], named: dict[str, Any], out: Any) -> Any:
        given = self._inputs(tensors, named)
        on_device = [(name, tensor) for name, tensor in (*given.items(), ("out", out)) if is_device_array(tensor)]
        device = device_of(*on_device[0]) if on_device else self._home_of_constants(given)
        if on_device and (out is None or on_device[-1][0] == "out"):
            arrays = [_resident(name, tensor, device) for name, tensor in given.items()]
            result = device._result(self._fresh_output) if out is None else out
            repeatable = out is not None and not named and all(map(_stays_put, tensors))
            self._enqueue(device, [*arrays, result], given, tensors if repeatable else None, fresh=out is None)
            return result
        return self._call_from_host(device, given, out)

    def _call_from_host(self, device: Device, given: dict[str, Any], out: Any) -> Any:
        """Waits for the result, so a device that shares the host's memory can work on the arrays where they are."""
        spec = self.problem.output
        target = np.empty(spec.shape, spec.dtype) if out is None else _writable(out, spec)
        arrays = []
        for name, tensor in given.items():
            if _stays_put(tensor):
                arrays.append(_resident(name, tensor, device))
                continue
            host = host_array(name, tensor)
            _check_match(name, host, self.problem.inputs[name])
            check_host_overlap(self.problem, name, host, target)
            # Two buffers over the same host memory are undefined, so an input that is also the output is copied.
            borrowed = None if np.may_share_memory(host, target) else device._borrow(np.asarray(host, order="C"), False)
            arrays.append(device.to_device(host) if borrowed is None else borrowed)
        in_place = device._borrow(target, True) if target.flags.c_contiguous else None
        result = device._result(self._fresh_output) if in_place is None else in_place
        try:
            self._enqueue(device, [*arrays, result], given, None, fresh=True)
            if in_place is not None:
                device._give_back(in_place)
            elif spec.size and out is None:
                target = result.get()
            elif spec.size:
                target[...] = result.get()
        except BaseException:
            device.finish()  # A kernel may still be using host memory that is about to be freed.
            raise
        return target if out is None else out

    def _inputs(self, tensors: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """The tensors that the problem reads, by name and in its order."""
        problem, names = self.problem, self.problem.op.tensors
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

    def _home_of_constants(self, given: dict[str, Any]) -> Device:
        held = (item for item in given.items() if isinstance(item[1], Constant) and item[1]._on_device)
        return next((device_of(name, tensor._tensor) for name, tensor in held), self.device)

    def _enqueue(
        self, device: Device, arrays: list[Any], given: dict[str, Any], repeatable: Sequence[Any] | None, fresh: bool
    ) -> None:
        """`fresh` says that the output was made for this call, and so overlaps nothing."""
        layout = (device, *[(a.shape, a.strides, a.dtype, a.offset % MAX_ALIGNMENT, a.queue) for a in arrays])
        executor = self._by_layout.get(layout) or self._executor(layout, device, arrays)
        if not fresh:
            check_device_overlap(self.problem, device, arrays)
        if not self.problem.op.takes_views and not all(map(_is_whole, arrays)):
            self._enqueue_on_copies(device, arrays, given)
            return
        constants = [given[name] for name in self.problem.constants]
        keeps_packed = bool(constants) and all(isinstance(tensor, Constant) for tensor in constants)
        key = (executor, *map(id, constants))
        with executor.lock:
            self._last = None
            packed = self._packed.get(key) if keeps_packed else None
            target = packed if packed is not None or not keeps_packed else _prepared_buffers(executor)
            executor.bind(arrays, target)
            executor.enqueue(arrays, prepared=packed is not None)
            if packed is None and target is not None:
                self._packed[key] = target
                for tensor in constants:
                    weakref.finalize(tensor, _forget, weakref.ref(self), key)
            if repeatable is not None:
                references = [_left_out if tensor is None else weakref.ref(tensor) for tensor in repeatable]
                watched = [at for at, tensor in enumerate(repeatable) if not isinstance(tensor, Constant | None)]
                self._last = _Call(executor, references, weakref.ref(arrays[-1]), watched, keeps_packed)

    def _enqueue_on_copies(self, device: Device, arrays: list[Any], given: dict[str, Any]) -> None:
        whole = [array if _is_whole(array) else device._empty(TensorSpec(array.shape, array.dtype)) for array in arrays]
        for array, stand_in in zip(arrays[:-1], whole, strict=False):
            if stand_in is not array:
                _copier(device, spec_of("a view", array))(array, out=stand_in)
        self._enqueue(device, whole, given, None, fresh=True)
        if whole[-1] is not arrays[-1]:
            _copier(device, spec_of("out", whole[-1]))(whole[-1], out=arrays[-1])

    def _executor(self, layout: Any, device: Device, arrays: list[Any]) -> Executor:
        """Checks arrays that are laid out in a way not seen before, and finds the plan for them."""
        problem, names = self.problem, [*self.problem.inputs, "out"]
        for name, array, spec in zip(names, arrays, [*problem.inputs.values(), problem.output], strict=True):
            _check_match(name, array, spec)
            if not device._holds(array):
                raise InvalidArgumentError(
                    f"{name} is on another device or context; expected all tensors on {device.name}"
                )
        check_distinct_elements(arrays[-1])
        plan = self._plan_for(device, [spec_of(name, array) for name, array in zip(names, arrays, strict=True)])
        if len(self._by_layout) >= _VARIANTS_KEPT:
            self._by_layout, self._executors, self._packed = {}, {}, {}
        executor = self._executors.get((device, plan.hash)) or Executor(device, plan, self._binaries)
        self._by_layout[layout] = self._executors[device, plan.hash] = executor
        return executor

    def _plan_for(self, device: Device, specs: list[TensorSpec]) -> Plan:
        problem = self.problem
        described = [*problem.inputs.values(), problem.output]
        suits = (
            met.strides == own.strides and met.alignment >= own.alignment
            for met, own in zip(specs, described, strict=True)
        )
        if problem.op.takes_views and not all(suits):
            problem = replace(problem, inputs=dict(zip(problem.inputs, specs, strict=False)), output=specs[-1])
        if device.info != self.device.info:
            return choose(Variants(problem, device.info)).plan
        if problem is self.problem:
            return self._plan
        variants = Variants(problem, device.info)
        return variants.plan(variants.nearest(self.config) or variants.default)


def _left_out() -> None:
    """Stands where a weak reference would, for a tensor that was left out."""


def _stays_put(tensor: Any) -> bool:
    return tensor is None or isinstance(tensor, Constant) or is_device_array(tensor)


def _resident(name: str, tensor: Any, device: Device) -> Any:
    if isinstance(tensor, Constant):
        return tensor._on(device)
    return tensor if is_device_array(tensor) else device.to_device(host_array(name, tensor))


def _check_match(name: str, array: Any, spec: TensorSpec) -> None:
    if array.shape != spec.shape:
        raise invalid(f"the shape of {name}", array.shape, str(spec.shape))
    if array.dtype != spec.dtype:
        raise invalid(f"the dtype of {name}", array.dtype.name, spec.dtype.name)


def _writable(out: Any, spec: TensorSpec) -> HostArray:
    target = np.asarray(out) if hasattr(out, "__array__") else None
    if (
        target is None
        or not target.flags.writeable
        or (target.size and not np.may_share_memory(target, np.asarray(out)))
    ):
        raise invalid("out", f"a read-only {type(out).__name__}" if target is not None else out, "a writable array")
    _check_match("out", target, spec)
    check_distinct_elements(target)
    return target


def _is_whole(array: DeviceArray) -> bool:
    return array.offset == 0 and spec_of("a tensor", array).is_dense


def _prepared_buffers(executor: Executor) -> dict[str, DeviceArray]:
    return {buffer.name: executor.device._empty(buffer.spec) for buffer in executor.plan.with_role("prepared")}


def _forget(owner: weakref.ref[Kernel], key: Any) -> None:
    if kernel := owner():
        kernel._packed.pop(key, None)


@functools.lru_cache(maxsize=_VARIANTS_KEPT)
def _copier(device: Device, spec: TensorSpec) -> Kernel:
    return Kernel(Copy().problem(spec), device, config={})
