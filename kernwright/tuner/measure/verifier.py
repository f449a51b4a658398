"""Decides whether a plan gives the right answer, and touches nothing else."""

import functools
import math

import numpy as np

from kernwright.algorithms.tiling import Tiling
from kernwright.backends.agent import AgentDevice
from kernwright.backends.device import Device, DeviceArray
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.accuracy import largest_magnitude, mismatch
from kernwright.core.dtypes import F32, FLOATS, S32, HostArray, unsigned
from kernwright.core.plan import Buffer, Plan
from kernwright.core.tensor import TensorSpec
from kernwright.runtime.executor import Executor
from kernwright.store.binaries import Binaries
from kernwright.tuner.measure.canaries import INPUT_PATTERN, OUTPUT_PATTERN, SCRATCH_PATTERN, Guarded
from kernwright.tuner.measure.fixture import Answer, Fixture
from kernwright.tuner.measure.remote_screen import RemoteScreen

# Above this many elements, comparing on the device repays the build of the kernel that does it.
_LARGE = 1 << 19


class Verifier:
    """Holds one fixture on a device. `misaligned` gives every tensor the worst address that its spec allows."""

    def __init__(self, device: Device, fixture: Fixture, misaligned: bool = False) -> None:
        self.device, self.fixture = device, fixture
        inputs = [Guarded(device, spec, misaligned, INPUT_PATTERN, not fixture.trusted) for spec in fixture.input_specs]
        self.inputs = dict(zip(fixture.inputs, inputs, strict=True))
        self._outputs = [_Output(device, answer, misaligned, fixture.trusted) for answer in fixture.answers]
        #: The inputs, and then the outputs.
        self.tensors = [*inputs, *(output.guarded for output in self._outputs)]
        self.arrays = [guarded.array for guarded in self.tensors]
        self._fill_inputs()
        self._remote_screen = None
        if isinstance(device, AgentDevice):
            answers = dict(zip(self.tensors[len(inputs) :], fixture.answers, strict=True))
            self._remote_screen = RemoteScreen(device, self._watched_inputs().values(), answers)

    def load(self, plan: Plan, binaries: Binaries | None = None) -> tuple[Executor, dict[str, Guarded]]:
        """An executor for a plan, and the guarded buffers of its own that it uses."""
        own = {
            buffer.name: Guarded(self.device, buffer.spec, pattern=SCRATCH_PATTERN)
            for buffer in plan.with_role("scratch", "prepared")
        }
        return Executor(self.device, plan, binaries, {name: guarded.array for name, guarded in own.items()}), own

    def fault(self, executor: Executor, own: dict[str, Guarded]) -> str | None:
        """Runs a loaded plan once on poisoned memory, and says what it did wrong, if anything."""
        for guarded in own.values():
            guarded.poison()
        for output in self._outputs:
            output.poison()
        run = functools.partial(executor.run, self.arrays)
        if not self._remote_screen:
            run()
        elif self._remote_screen.passes(run, [*self.tensors, *own.values()]):
            return None
        self.device.finish()
        fault = (
            _overrun({**self.inputs, **own}, thorough=False)
            or next(filter(None, (_overrun({"the output": own.guarded}, thorough=True) for own in self._outputs)), None)
            or self._changed_input()
            or next(filter(None, (output.mismatch() for output in self._outputs)), None)
        )
        if fault:
            self._fill_inputs()
        return fault

    def _fill_inputs(self) -> None:
        for name, guarded in self.inputs.items():
            guarded.poison()
            guarded.set(self.fixture.inputs[name])

    def _watched_inputs(self) -> dict[str, Guarded]:
        """The large inputs of trusted kernels are left to the final round, whose check fails if they have changed."""
        largest = _LARGE if self.fixture.trusted else math.inf
        return {
            name: own for name, own in self.inputs.items() if 0 < own.spec.size <= largest and 0 not in own.spec.strides
        }

    def _changed_input(self) -> str | None:
        for name, guarded in self._watched_inputs().items():
            if mismatch(guarded.get(), self.fixture.inputs[name], 0):
                return f"it wrote to its input {name}"
        return None


def _overrun(buffers: dict[str, Guarded], thorough: bool) -> str | None:
    for name, guarded in buffers.items():
        if place := guarded.damage(thorough):
            return f"it wrote {place} of {name}"
    return None


class _Output:
    def __init__(self, device: Device, answer: Answer, misaligned: bool, trusted: bool) -> None:
        self._answer, spec = answer, answer.spec
        self.guarded = Guarded(device, spec, misaligned, OUTPUT_PATTERN, not trusted)
        self._poison = None
        if (poison := _own_poison(answer, trusted)) is not None:
            self._poison = Guarded(device, spec, misaligned)
            self._poison.set(poison)
        comparable = spec.dtype in FLOATS or (not answer.tolerance and spec.itemsize <= 4)
        screened = spec.size > _LARGE and spec.is_dense and comparable and not isinstance(device, AgentDevice)
        self._screen = _Screen(device, answer) if screened else None

    def poison(self) -> None:
        if self._poison:
            self.guarded.copy_from(self._poison)
        else:
            self.guarded.poison()

    def mismatch(self) -> str | None:
        if self._screen and self._screen.passes(self.guarded.array):
            return None
        return mismatch(self.guarded.get(), self._answer.expected, self._answer.tolerance, self._answer.slack)


def _own_poison(answer: Answer, trusted: bool) -> HostArray | None:
    """What to fill an output with, where the canaries' pattern could pass for a right answer."""
    spec, expected = answer.spec, answer.expected
    if not answer.tolerance and (spec.itemsize <= 2 or not trusted):
        # Any fixed pattern is some 8- or 16-bit element's right value, but the inverse of the answer never is.
        return np.asarray(~expected.astype(spec.dtype, copy=False).view(unsigned(spec.itemsize))).view(spec.dtype)
    if spec.dtype.kind == "f" and not trusted and (undefined := np.isnan(expected)).any():
        return np.where(undefined, 0, np.nan).astype(spec.dtype)
    return None


class _Screen:
    """Compares on the device. It passes only answers that are right; the host has the last word on the others."""

    def __init__(self, device: Device, answer: Answer) -> None:
        spec, tolerance = answer.spec, answer.tolerance
        expected = answer.expected.astype(F32 if tolerance else spec.dtype, copy=False).reshape(-1)
        got = TensorSpec(spec.size, spec.dtype, alignment=spec.alignment)
        specs = {"got": got, "expected": TensorSpec(spec.size, expected.dtype), "y": TensorSpec(1, S32)}
        views = {name: View.of(name, own, "i") for name, own in specs.items()}
        if not tolerance:
            views.update({name: views[name].as_bits() for name in ("got", "expected")})
        context = {"tolerance": tolerance, "floor": tolerance * largest_magnitude(expected) / 2 if tolerance else 0}
        launch = Tiling("ops/compare.jinja", views, Grid({"i": spec.size}, {"i": 4}), 4, context).launch(
            "compare", device.info, None
        )
        buffers = tuple(Buffer(name, "output" if name == "y" else "input", own) for name, own in specs.items())
        self._executor = Executor(device, Plan(buffers, (launch,)))
        self._expected, self._flag = device.allocate(specs["expected"]), device.allocate(specs["y"])
        self._expected.set(expected)

    def passes(self, got: DeviceArray) -> bool:
        self._flag.set(np.zeros(1, S32))
        self._executor.run((got, self._expected, self._flag))
        return not self._flag.get()[0]
