"""A problem is one call without its data; an operator says what it means; an algorithm is one way to compute it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from kernwright.core.accuracy import largest_magnitude, spread
from kernwright.core.device_info import DeviceInfo
from kernwright.core.digest import digest
from kernwright.core.dtypes import F16, F32, DType, HostArray, short_name
from kernwright.core.epilogue import Epilogue
from kernwright.core.plan import Plan
from kernwright.core.sampling import random_array
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec, shape_text

OUTPUT = "y"
#: The parameter that names tensors which a caller may pass, and which are then not read.
UNREAD = "unread"
_TOLERANCES = {F32: 2e-5, F16: 2e-3, np.dtype(np.float64): 1e-12}
#: Roughly the arithmetic that a device does in the time that it takes to move one byte.
_FLOPS_PER_BYTE = 10
_HALF_ARITHMETIC_TOLERANCE = 1e-2

#: Chooses one of some values. The conformance tests pass one that Hypothesis drives.
Pick = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """An operator with its tensors' specs and its normalised parameters. It knows no device."""

    op: "Op"
    inputs: Mapping[str, TensorSpec]
    output: TensorSpec
    params: Mapping[str, Any] = field(default_factory=dict)
    epilogue: Epilogue = field(default_factory=Epilogue)
    constants: tuple[str, ...] = ()
    #: Outputs after the first, by name. Only operators that networks alone use have any.
    more_outputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    #: Small tensors made of a call's parameters, such as its scales. Their values are no part of the config id.
    tables: Mapping[str, HostArray] = field(default_factory=dict)

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """Of all that is read: the inputs and the tables."""
        return {**self.inputs, **{name: TensorSpec(table.shape, table.dtype) for name, table in self.tables.items()}}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {OUTPUT: self.output, **self.more_outputs}

    @property
    def first_input(self) -> TensorSpec:
        return next(iter(self.inputs.values()), self.output)

    @property
    def allows_half(self) -> bool:
        """Whether its f16 tensors may be multiplied, and summed over short runs, in half precision."""
        return self.op.built_in and self.params.get("arithmetic") == "f16"

    @cached_property
    def config_id(self) -> str:
        """A prefix for people to read, then a hash of the whole problem."""
        first = self.first_input
        layout = self.params.get("layout", "") if self.op.has_layout else ""
        parts = [self.op.name, layout.lower(), short_name(first.dtype), shape_text(first.shape), *self.op.tags(self)]
        blank = replace(self, tables={name: np.zeros_like(table) for name, table in self.tables.items()})
        return "_".join([*filter(None, parts), digest(blank.to_json(), 10)])

    @cached_property
    def family(self) -> str:
        """Is the same for problems that differ only in shapes, views and epilogue: they can lend each other configs."""
        return digest([self.op.name, self.op.kinship(self)])

    def to_json(self) -> dict[str, Any]:
        """Keys that format version 1 lacks are left out where they are empty, so that its config ids stay."""
        return {
            "operator": self.op.name,
            "inputs": _named_specs(self.inputs),
            "output": self.output.to_json(),
            "params": dict(self.params),
            "epilogue": self.epilogue.to_json(),
            "constants": list(self.constants),
            **({"more_outputs": _named_specs(self.more_outputs)} if self.more_outputs else {}),
            **({"tables": self._listed_tables()} if self.tables else {}),
        }

    def _listed_tables(self) -> dict[str, Any]:
        return {name: [table.dtype.name, table.tolist()] for name, table in self.tables.items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], op: "Op") -> "Problem":
        return cls(
            op,
            {entry["name"]: TensorSpec.from_json(entry) for entry in data["inputs"]},
            TensorSpec.from_json(data["output"]),
            {name: tuple(value) if isinstance(value, list) else value for name, value in data["params"].items()},
            Epilogue.from_json(data["epilogue"]),
            tuple(data["constants"]),
            {entry["name"]: TensorSpec.from_json(entry) for entry in data.get("more_outputs", ())},
            {name: np.array(values, dtype) for name, (dtype, values) in data.get("tables", {}).items()},
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Problem) or self.config_id != other.config_id:
            return False
        return self._listed_tables() == other._listed_tables()

    def __hash__(self) -> int:
        return hash(self.config_id)

    def __repr__(self) -> str:
        return f"<Problem {self.config_id}>"


def _named_specs(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": name, **spec.to_json()} for name, spec in specs.items()]


class Algorithm(ABC):
    """One way to compute an operator. All that apply compete in one search."""

    name: str

    @abstractmethod
    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        """The knobs, or None where the algorithm does not apply."""

    @abstractmethod
    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        """Renders the kernels and works out their geometry. Nothing else does."""


class Op(ABC):
    """What is computed: validation, the right answer, the cost, and the algorithms."""

    name: str
    #: Options for the command line's help, such as "--x 1x64x26x26 --stride 2".
    usage: str = ""
    #: The names of the tensor arguments, in order.
    tensors: tuple[str, ...]
    #: Inputs that `out` may be, element for element. Any other overlap is refused.
    in_place: tuple[str, ...] = ()
    #: Inputs that some algorithm packs, so that it matters whether they are constant.
    packable: tuple[str, ...] = ()
    #: Part of the package, so that another process can import it, and its kernels change only when the package does.
    built_in: bool = True
    #: The parameter `layout` is a memory order.
    has_layout: bool = True
    #: Its kernels take offsets and strides. Otherwise views are copied on the way in and out.
    takes_views: bool = True

    # What a network's planner needs to know.
    #: Its kernels store through the output cursor and its reference applies the problem's epilogue, so elementwise
    #: work that follows it can be fused in. The output may then be of the other float type.
    takes_epilogue: bool = False
    #: The optional input that is added to the result, if there is one. An epilogue's first operand gets its name.
    addend: str = ""
    #: Float inputs that may be f32 where the others are f16. A network keeps them so.
    wide_inputs: tuple[str, ...] = ()
    #: Inputs that may have extent 1 on some axes, and then broadcast: the axes as a slice, by name.
    broadcasts: ClassVar[Mapping[str, slice]] = {}
    #: It reads each element of `x` many times, so an image in the wrong memory order is worth copying first.
    rereads: bool = False
    #: It sums products of two tensors, which is where f16 pays. Other operators take the type of their neighbours.
    is_product: bool = False
    #: It treats all axes alike, and these parameters have an entry for each. It can then get its axes in memory order.
    per_axis: tuple[str, ...] = ()

    #: Validates a call, given with a TensorSpec for each tensor. Its signature is the operator's.
    problem: Callable[..., Problem]

    @abstractmethod
    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        """The right answer, by NumPy alone, in the output's type or a more precise one."""

    def references(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]:
        """The right answer for each output."""
        return [self.reference(problem, inputs)]

    def slack(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray] | None:
        """For each output, how far each element may be off beyond the tolerance. None where none may.

        A network can ask for any epilogue, such as a logarithm of sums that lie near 0. What that makes of an error
        within the tolerance is no fault of the kernel's. Nor can sums in half precision be as exact as a narrow clamp
        of them would ask.
        """
        epilogue = problem.epilogue
        if epilogue.as_arguments() is not None and not (problem.allows_half and epilogue.saturates):
            return None
        result = self.reference(replace(problem, epilogue=Epilogue()), inputs).astype(np.float64)
        error = self.tolerance(problem) * (np.abs(result) + largest_magnitude(result) / 2)
        return [spread(*(epilogue.apply(result + share * error, inputs) for share in (0, -1, 1)))]

    @abstractmethod
    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        """The candidates. The first that applies supplies the default."""

    def example(self, pick: Pick) -> dict[str, Any]:
        """The arguments of a small valid call, for the conformance tests."""
        raise NotImplementedError(f"{self.name} has no examples")

    def tags(self, problem: Problem) -> Sequence[str]:
        """The parameters worth showing in the config id."""
        return ()

    def kinship(self, problem: Problem) -> Any:
        """What two problems must share for the winner of one to be a fair guess for the other."""
        return [problem.first_input.dtype.name, dict(problem.params)]

    def tolerance(self, problem: Problem) -> float:
        """The t in `|got - exact| <= t * (|exact| + max|exact| / 2)`. 0 means bit for bit."""
        if problem.allows_half:
            return _HALF_ARITHMETIC_TOLERANCE
        # Matrix units round the sums of f16 products less well than f32 arithmetic does.
        dtype = F16 if self.takes_epilogue and problem.first_input.dtype == F16 else problem.output.dtype
        return _TOLERANCES.get(dtype, 0.0)

    def flops(self, problem: Problem) -> int:
        return 0

    def bytes_moved(self, problem: Problem) -> int:
        return sum(spec.nbytes for spec in (*problem.inputs.values(), *problem.outputs.values()))

    def work(self, problem: Problem) -> float:
        """The arithmetic, or the memory traffic counted as arithmetic, whichever is likely to take longer."""
        return 1 + max(self.flops(problem), _FLOPS_PER_BYTE * self.bytes_moved(problem))

    def input_dtype(self, name: str, dtype: DType) -> DType:
        """The type of one tensor when the command line or a workload names one type for the whole call."""
        return dtype

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Data on which a wrong kernel gives a wrong answer."""
        return {name: random_array(spec, rng) for name, spec in problem.inputs.items()}


class MultiOutputOp(Op):
    """An operator whose problems have `more_outputs`."""

    @abstractmethod
    def references(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]: ...

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        return self.references(problem, inputs)[0]
