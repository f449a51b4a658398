"""A user's kernel as an operator with one algorithm."""

import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from kernwright.api.custom_geometry import LOCAL_KNOBS, Extents, ListedSpace, extents, fits, local_options
from kernwright.api.custom_shader import completed
from kernwright.api.custom_template import LANGUAGES, Template, language_of
from kernwright.backends.device import host_array
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import InvalidArgumentError, UnsupportedError, invalid
from kernwright.core.plan import Argument, Buffer, Launch, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Op, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import arguments
from kernwright.tuner.foreign import ForeignOp

MOST_CONFIGS = 200_000
# Beyond this, running the reference just to learn a shape could exhaust the host's memory.
_MOST_BYTES_TO_LEARN_A_SHAPE = 4 << 30


class Callback:
    """A user's function. It is passed the values that it names, and what it raises becomes an error that names it."""

    def __init__(self, role: str, function: Any) -> None:
        try:
            self.parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise invalid(role, function, "a function with named arguments, such as a lambda") from None
        self.role, self._function = role, function
        self._takes_all = any(own.kind is own.VAR_KEYWORD for own in self.parameters)
        self.parameters = [own for own in self.parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
        self.required = [own.name for own in self.parameters if own.default is own.empty]

    def check_names(self, known: Sequence[str]) -> None:
        for name in self.required:
            if name not in known:
                raise invalid(f"an argument of {self.role}", name, f"one of {', '.join(known)}")

    def __call__(self, values: Mapping[str, Any]) -> Any:
        names = values if self._takes_all else [own.name for own in self.parameters if own.name in values]
        named = {name: values[name] for name in names}
        leading = [
            named.pop(own.name) for own in self.parameters if own.kind is own.POSITIONAL_ONLY and own.name in named
        ]
        try:
            return self._function(*leading, **named)
        except Exception as error:
            raise InvalidArgumentError(f"{self.role} raised {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Definition:
    """The arguments of custom_op, checked."""

    #: By language.
    templates: Mapping[str, Template]
    knobs: Mapping[str, Sequence[Any]]
    scalars: Mapping[str, Any]
    reference: Callback
    grid: Callback
    local: Callback | None
    constraint: Callback | None
    output: Callback | None
    tuning_inputs: Callback | None
    tolerance: float | None


class CustomOp(ForeignOp):
    """A kernel defined with kernwright.custom_op."""

    has_layout = takes_views = False

    def __init__(self, name: str, tensors: Sequence[str], definition: Definition, timeout: float | None) -> None:
        self.name, self.tensors, self.timeout = name, tuple(tensors), timeout
        self.usage = " ".join(f"--{tensor} SHAPE" for tensor in tensors)
        self._definition = definition
        self._kernel = _UserKernel(name, definition)
        self._problems = lru_cache(maxsize=1024)(self._problem)
        kinds = inspect.Parameter
        self.signature = inspect.Signature(
            [kinds(tensor, kinds.POSITIONAL_OR_KEYWORD) for tensor in tensors]
            + [kinds(scalar, kinds.KEYWORD_ONLY, default=value) for scalar, value in definition.scalars.items()]
        )

        def problem(*specs: Any, **named: Any) -> Problem:
            given = {**definition.scalars, **self.signature.bind(*specs, **named).arguments}
            scalars = [_scalar(name, given[name], default) for name, default in definition.scalars.items()]
            return self._problems(tuple(_dense(name, given[name]) for name in tensors), tuple(scalars))

        problem.__signature__ = self.signature  # type: ignore[attr-defined]
        self.problem = problem

    def _problem(self, specs: tuple[TensorSpec, ...], scalars: tuple[Any, ...]) -> Problem:
        inputs = dict(zip(self.tensors, specs, strict=True))
        params = dict(zip(self._definition.scalars, scalars, strict=True))
        return Problem(self, inputs, _dense(f"the output of {self.name}", self._output(inputs, params)), params)

    def _output(self, inputs: dict[str, TensorSpec], params: dict[str, Any]) -> TensorSpec:
        if output := self._definition.output:
            if not isinstance(spec := output({**inputs, **params}), TensorSpec):
                raise invalid("the result of output", spec, "a kernwright.TensorSpec")
            return spec
        if (size := sum(spec.nbytes for spec in inputs.values())) > _MOST_BYTES_TO_LEARN_A_SHAPE:
            raise InvalidArgumentError(
                f"the inputs of {self.name} take {size:,} bytes of memory, too large to run the reference on for the "
                "output's shape; give custom_op an `output` function"
            )
        zeros = {name: np.zeros(spec.shape, spec.dtype) for name, spec in inputs.items()}
        answer = self._answer({**zeros, **self._given_inputs(inputs, params, np.random.default_rng(0))}, params)
        return TensorSpec(answer.shape, answer.dtype)

    def _answer(self, arrays: Mapping[str, HostArray], params: Mapping[str, Any]) -> HostArray:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            answer = self._definition.reference({**arrays, **params})
        if answer is None or isinstance(answer, tuple):
            raise invalid("the result of reference", answer, "one array")
        return host_array("the result of reference", answer)

    def _given_inputs(
        self, specs: Mapping[str, TensorSpec], params: Mapping[str, Any], rng: np.random.Generator
    ) -> dict[str, HostArray]:
        make = self._definition.tuning_inputs
        given = make({**specs, **params, "rng": rng}) if make else {}
        if not isinstance(given, Mapping) or not given.keys() <= specs.keys():
            raise invalid("the result of tuning_inputs", given, f"a dict of arrays for any of {', '.join(specs)}")
        arrays = {name: host_array(f"the tuning input {name}", value) for name, value in given.items()}
        for name, array in arrays.items():
            if array.shape != specs[name].shape:
                raise invalid(f"the shape of the tuning input {name}", array.shape, str(specs[name].shape))
        return {name: np.array(array, specs[name].dtype, order="C") for name, array in arrays.items()}

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        # It gets copies, since it may well work in place.
        answer = self._answer({name: array.copy() for name, array in inputs.items()}, problem.params)
        if answer.shape != problem.output.shape:
            raise invalid("the shape that reference gives", answer.shape, f"{problem.output.shape}, whatever the data")
        return np.asarray(answer, order="C")

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        return {**Op.tuning_inputs(self, problem, rng), **self._given_inputs(problem.inputs, problem.params, rng)}

    def tolerance(self, problem: Problem) -> float:
        own = self._definition.tolerance
        return super().tolerance(problem) if own is None else own

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        if (needed := language_of(device)) not in self._definition.templates:
            [given] = self._definition.templates
            raise UnsupportedError(
                f"{self.name} is written in {LANGUAGES[given]}, and {device.key} needs {LANGUAGES[needed]}; "
                "custom_op takes both, as template={'opencl': ..., 'glsl': ...}"
            )
        return [self._kernel]

    def explain(self, problem: Problem, device: DeviceInfo, config: Config, log: str) -> str:
        template = self._definition.templates[language_of(device)]
        return template.explain(log, self._kernel.launch_values(problem, config)[0])


@dataclass(eq=False)
class _UserKernel(Algorithm):
    owner: str
    definition: Definition
    name: str = ""
    _spaces: dict[Any, Space] = field(default_factory=dict)

    def space(self, problem: Problem, device: DeviceInfo) -> Space:
        if (space := self._spaces.get((problem, device))) is None:
            members = list(itertools.islice(self._configs(problem, device), MOST_CONFIGS + 1))
            if not members:
                raise UnsupportedError(
                    f"{problem.config_id} has no legal config on {device.name}: under every value of the knobs the "
                    "constraint is false, or the grid is empty, or the local size does not divide it or is above "
                    f"{device.max_local_size}"
                )
            if len(members) > MOST_CONFIGS:
                raise InvalidArgumentError(f"{self.owner} has more than {MOST_CONFIGS:,} configs; add a constraint")
            if len({len(member) for member in members}) > 1:
                raise InvalidArgumentError("grid gives different numbers of axes; expected one number for all knobs")
            space = ListedSpace.of(members)
            self._spaces = {**dict(list(self._spaces.items())[-15:]), (problem, device): space}
        return space

    def _configs(self, problem: Problem, device: DeviceInfo) -> Iterator[Config]:
        definition = self.definition
        sees_local = not definition.templates[language_of(device)].variables.isdisjoint(LOCAL_KNOBS)
        for chosen in itertools.product(*definition.knobs.values()):
            config = dict(zip(definition.knobs, chosen, strict=True))
            values = _values(problem, config)
            if definition.constraint and not definition.constraint(values):
                continue
            grid = extents("the result of grid", definition.grid(values))
            if 0 in grid:
                continue
            if (local := self._local(values, grid)) is None:
                options = local_options(grid, device, not sees_local)
                yield from ({**config, **dict(zip(LOCAL_KNOBS, local, strict=False))} for local in options)
            elif fits(local, grid, device):
                yield config

    def _local(self, values: Mapping[str, Any], grid: Extents) -> Extents | None:
        """From the user's function, or else from the knobs. None if neither has it."""
        if self.definition.local:
            local = extents("local", self.definition.local(values))
        elif LOCAL_KNOBS[0] in values:
            local = extents("the local size", [values.get(name, 1) for name in LOCAL_KNOBS[: len(grid)]])
        else:
            return None
        if len(local) != len(grid):
            raise invalid("local", local, f"a size for each axis of the grid {grid}")
        return local

    def launch_values(self, problem: Problem, config: Config) -> tuple[dict[str, Any], Extents, Extents]:
        """What the template sees, the grid and the local size."""
        values = _values(problem, config)
        grid = extents("the result of grid", self.definition.grid(values))
        local = self._local(values, grid)
        assert local is not None, "a legal config has a local size"
        return {**values, **dict(zip(LOCAL_KNOBS, (*local, 1, 1), strict=False))}, grid, local

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        values, grid, local = self.launch_values(problem, config)
        template = self.definition.templates[language_of(device)]
        source = template.render(values)
        if template.language == "glsl":
            source = completed(source, local, device)
        inputs = [Buffer(_buffer_name(name, problem), "input", spec) for name, spec in problem.inputs.items()]
        buffers = (*inputs, Buffer(OUTPUT, "output", problem.output))
        pointers = tuple(Argument("pointer", buffer.name) for buffer in buffers)
        return Plan(
            buffers, (Launch(template.kernel_name(source), source, pointers, grid, local if local[0] else None),)
        )


def _values(problem: Problem, config: Config) -> dict[str, Any]:
    return {**problem.inputs, "out": problem.output, **problem.params, **config}


def _buffer_name(name: str, problem: Problem) -> str:
    """An input may have the name that every plan gives its output."""
    if name == OUTPUT:
        while name in problem.inputs:
            name += "_in"
    return name


def _dense(name: str, spec: TensorSpec | None) -> TensorSpec:
    spec = arguments.require(name, spec)
    if spec.dtype.kind not in "fiub" or spec.itemsize > 8:
        raise invalid(f"the dtype of {name}", spec.dtype.name, "a float, integer or bool type of up to 8 bytes")
    return TensorSpec(spec.shape, spec.dtype)


def _scalar(name: str, value: Any, default: Any) -> Any:
    """A scalar keeps its default's type, so that 2 for a float reaches the source as 2.0."""
    value = arguments.plain(value)
    if isinstance(default, bool):
        return arguments.flag(name, value)
    if isinstance(default, float):
        return arguments.real(name, value)
    if type(value) is not type(default):
        raise invalid(name, value, "a whole number" if isinstance(default, int) else "text")
    return value
