"""A problem is one call without its data; an operator says what it means; an algorithm is one way to compute it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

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

    @property
    def first_input(self) -> TensorSpec:
        return next(iter(self.inputs.values()), self.output)

    @cached_property
    def config_id(self) -> str:
        """A prefix for people to read, then a hash of the whole problem."""
        first = self.first_input
        layout = self.params.get("layout", "") if self.op.has_layout else ""
        parts = [self.op.name, layout.lower(), short_name(first.dtype), shape_text(first.shape), *self.op.tags(self)]
        return "_".join([*filter(None, parts), digest(self.to_json(), 10)])

    @cached_property
    def family(self) -> str:
        """Is the same for problems that differ only in shapes, views and epilogue: they can lend each other configs."""
        return digest([self.op.name, self.op.kinship(self)])

    def to_json(self) -> dict[str, Any]:
        return {
            "operator": self.op.name,
            "inputs": [{"name": name, **spec.to_json()} for name, spec in self.inputs.items()],
            "output": self.output.to_json(),
            "params": dict(self.params),
            "epilogue": asdict(self.epilogue),
            "constants": list(self.constants),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], op: "Op") -> "Problem":
        return cls(
            op,
            {entry["name"]: TensorSpec.from_json(entry) for entry in data["inputs"]},
            TensorSpec.from_json(data["output"]),
            {name: tuple(value) if isinstance(value, list) else value for name, value in data["params"].items()},
            Epilogue.from_json(data["epilogue"]),
            tuple(data["constants"]),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self.config_id == other.config_id

    def __hash__(self) -> int:
        return hash(self.config_id)

    def __repr__(self) -> str:
        return f"<Problem {self.config_id}>"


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

    #: Validates a call, given with a TensorSpec for each tensor. Its signature is the operator's.
    problem: Callable[..., Problem]

    @abstractmethod
    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        """The right answer, by NumPy alone, in the output's type or a more precise one."""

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
        return _TOLERANCES.get(problem.output.dtype, 0.0)

    def flops(self, problem: Problem) -> int:
        return 0

    def bytes_moved(self, problem: Problem) -> int:
        return sum(spec.nbytes for spec in problem.inputs.values()) + problem.output.nbytes

    def input_dtype(self, name: str, dtype: DType) -> DType:
        """The type of one tensor when the command line or a workload names one type for the whole call."""
        return dtype

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Data on which a wrong kernel gives a wrong answer."""
        return {name: random_array(spec, rng) for name, spec in problem.inputs.items()}
