"""Every way to run one problem on one device."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from kernwright.algorithms.buffers import buffers_of
from kernwright.algorithms.bundling import with_bundles
from kernwright.codegen.watchdog import within_watchdog
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.errors import UnsupportedError, invalid
from kernwright.core.plan import Launch, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec, shape_text

ALGORITHM = "algorithm"
_LOCAL_SIZE = "local_size"
#: The doubt that falls on every config of an unlikely algorithm.
_UNLIKELY = 0.5


class _Nothing(Algorithm):
    """For an empty output."""

    name = "empty"

    def space(self, problem: Problem, device: DeviceInfo) -> Space:
        return Space({}, {})

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        return Plan(buffers_of(problem), ())


class Variants:
    """The spaces of all of an operator's algorithms as one. A built-in config names its algorithm."""

    def __init__(self, problem: Problem, device: DeviceInfo) -> None:
        _check_fits({**problem.inputs, "the output": problem.output}, device)
        self.problem, self.device = problem, device
        # Without a 64-bit type such elements are pairs of words, which have no vectors.
        in_pairs = problem.output.itemsize == 8 and not device.has(Feature.SIZED_INTEGERS)
        self._target = replace(device, max_vector_width=1) if in_pairs else device
        algorithms = problem.op.algorithms(problem, self._target) if problem.output.size else [_Nothing()]
        self._algorithms = {algorithm.name: algorithm for algorithm in algorithms}
        self._spaces: dict[str, Space | None] = {}

    @cached_property
    def default(self) -> Config:
        for name, space in self._applicable():
            if (config := space.nearest()) is not None:
                return _named(name, config)
        raise UnsupportedError(f"{self.problem.config_id} has no legal config on {self.device.name}")

    def configs(self) -> list[Config]:
        """Every legal config, the default first."""
        every = (_named(name, config) for name, space in self._applicable() for config in space)
        return [dict(self.default), *(config for config in every if config != self.default)]

    def starting_points(self) -> list[Config]:
        """Each algorithm's best guess."""
        guesses = ((name, space.nearest()) for name, space in self._applicable())
        return [_named(name, config) for name, config in guesses if config is not None]

    def showcase(self) -> Iterator[tuple[str, Config]]:
        """Each algorithm's guess, and then that with each optional knob turned on, under the knob's name."""
        for name, space in self._applicable():
            optional = {knob: values[-1] for knob, values in space.knobs.items() if None in values}
            for knob, fixed in {"": {}, **{knob: {knob: value} for knob, value in optional.items()}}.items():
                if (config := space.nearest(fixed=fixed)) is not None:
                    yield knob, _named(name, config)

    def doubt(self, config: Config) -> float:
        """Of a legal config. It is 0 for one that might well be the fastest."""
        space = self._space(config.get(ALGORITHM, ""))
        assert space is not None
        return space.doubt(_knobs(config)) + _UNLIKELY * space.unlikely

    def ladder(self) -> Iterator[Config]:
        """The default, and then configs that ask ever less of a device, for when it refuses those before them."""
        seen: list[Config] = []
        for name, config in self._rungs():
            if config is not None and (named := _named(name, config)) not in seen:
                seen.append(named)
                yield named

    def _rungs(self) -> Iterator[tuple[str, Config | None]]:
        for name, space in self._applicable():
            yield name, (guess := space.nearest())
            sizes = space.knobs.get(_LOCAL_SIZE, ())
            for size in sorted((own for own in sizes if guess and 0 < own < guess[_LOCAL_SIZE]), reverse=True)[:2]:
                yield name, space.nearest(guess, {_LOCAL_SIZE: size})
        for name, space in self._applicable():
            yield name, space.nearest(_plainest(space))
        for name, space in self._applicable():
            if "splits" in space.knobs:  # They shorten the loops.
                yield name, space.nearest(fixed={"splits": max(space.knobs["splits"])})

    @property
    def algorithms(self) -> list[str]:
        """Some may not apply."""
        return list(self._algorithms)

    def without(self, algorithms: Collection[str]) -> "Variants":
        if not algorithms:
            return self
        fewer = Variants(self.problem, self.device)
        fewer._algorithms = {name: own for name, own in self._algorithms.items() if name not in algorithms}
        return fewer

    def __contains__(self, config: Any) -> bool:
        space = self._space(config.get(ALGORITHM, "")) if isinstance(config, Mapping) else None
        return space is not None and _knobs(config) in space

    def nearest(self, config: Config) -> Config | None:
        """The legal config of the same algorithm that is most like one from another problem."""
        name = config.get(ALGORITHM, "")
        space = self._space(name)
        found = space.nearest(_knobs(config)) if space else None
        return None if found is None else _named(name, found)

    def completed(self, partial: Any, base: Config | None = None) -> Config:
        """A legal config with these values, and the others as near to `base`, or to the default, as they can be."""
        if not isinstance(partial, Mapping):
            raise invalid("config", partial, "a dict of knobs, as kernwright.configs gives")
        if partial in self:
            return dict(partial)
        base = base or self.default
        spaces = {name: space for name, space in self._applicable() if partial.get(ALGORITHM, name) == name}
        if not spaces:
            names = ", ".join(name for name, _ in self._applicable())
            raise invalid("the config's algorithm", partial.get(ALGORITHM), f"one of {names}")
        for name in sorted(spaces, key=lambda name: name != base.get(ALGORITHM, "")):
            wanted = _knobs(base) if name == base.get(ALGORITHM, "") else None
            if (found := spaces[name].nearest(wanted, _knobs(partial))) is not None:
                return _named(name, found)
        raise _illegal(_knobs(partial), list(spaces.values()))

    def plan(self, config: Config) -> Plan:
        plan = self._algorithms[config.get(ALGORITHM, "")].plan(self.problem, self._target, _knobs(config))
        plan = with_bundles(plan, self.problem, self._target)
        _check_fits({"the output" if own.name == OUTPUT else own.name: own.spec for own in plan.buffers}, self.device)
        if not self.problem.op.built_in:
            return plan
        launches = within_watchdog(plan.launches, self.problem.op.work(self.problem), self.device)
        return replace(plan, launches=tuple(_with_heading(launch, config) for launch in launches))

    def _space(self, name: Any) -> Space | None:
        if not isinstance(name, str) or name not in self._algorithms:
            return None
        if name not in self._spaces:
            self._spaces[name] = self._algorithms[name].space(self.problem, self._target)
        return self._spaces[name]

    def _applicable(self) -> Iterator[tuple[str, Space]]:
        """The unlikely algorithms come last."""
        for unlikely in (False, True):
            for name in self._algorithms:
                if (space := self._space(name)) is not None and space.unlikely == unlikely:
                    yield name, space


def _plainest(space: Space) -> Config:
    """The least of every knob, and no optional feature."""
    numbers = {name: [own for own in values if isinstance(own, int)] for name, values in space.knobs.items()}
    least = {name: min(values) for name, values in numbers.items() if values}
    return {**least, **{name: None for name, values in space.knobs.items() if None in values}}


def _with_heading(launch: Launch, config: Config) -> Launch:
    """Adds to the comment that a kernel starts with."""
    knobs = ", ".join(f"{name}={value}" for name, value in sorted(_knobs(config).items()))
    groups = f"groups of {shape_text(launch.local)}" if launch.local else "groups of the driver's choice"
    lines = [
        f"// Algorithm: {config[ALGORITHM]}. Config: {knobs or 'no knobs'}.",
        f"// Launch: {shape_text(launch.grid)} work-items in {groups}{', once for each constant' * launch.once}.",
    ]
    before, title, after = launch.source.partition("generated by Kernwright.\n")
    return replace(launch, source=before + title + "".join(f"{line}\n" for line in lines) + after)


def _named(algorithm: str, knobs: Config) -> Config:
    return {ALGORITHM: algorithm, **knobs} if algorithm else knobs


def _knobs(config: Mapping[str, Any]) -> Config:
    return {name: value for name, value in config.items() if name != ALGORITHM}


def _illegal(knobs: Config, spaces: list[Space]) -> Exception:
    for name, value in knobs.items():
        values = list(dict.fromkeys(value for space in spaces for value in space.knobs.get(name, ())))
        if not values:
            names = dict.fromkeys(knob for space in spaces for knob in space.knobs)
            return invalid("a knob of config", name, f"one of {', '.join(names) or 'none: the output is empty'}")
        if not any(type(value) is type(legal) and value == legal for legal in values):
            return invalid(f"the config's {name}", value, f"one of {values}")
    return invalid("config", knobs, "a legal combination of knobs; kernwright.configs lists them")


def _check_fits(tensors: Mapping[str, TensorSpec], device: DeviceInfo) -> None:
    for name, spec in tensors.items():
        if 0 < device.max_buffer < spec.nbytes:
            raise UnsupportedError(
                f"{name} {spec.shape} is too large for {device.name}: it takes {spec.nbytes:,} bytes of memory, "
                f"and the limit for one buffer is {device.max_buffer:,}"
            )
    if 0 < device.memory < (total := sum(spec.nbytes for spec in tensors.values())):
        raise UnsupportedError(
            f"the tensors are too large for {device.name}: they take {total:,} bytes of its {device.memory:,}"
        )
