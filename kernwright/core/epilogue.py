"""What happens to a result on its way to memory: an expression, which the output cursor applies at the store."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kernwright.core import expression
from kernwright.core.dtypes import F32, S32, HostArray
from kernwright.core.expression import CONSTANT, LOAD, Expr, apply, evaluate, load, loads_of, substituted

#: The name under which an epilogue reads what the kernel computed.
RESULT = "result"
#: The zero points of an 8-bit product, which are int32. One that a problem lacks is 0.
INPUT_ZERO, WEIGHT_ZERO = "input_zero", "weight_zero"
#: The activations that have no parameter. Each is the function of that name.
PLAIN_ACTIVATIONS = ("sigmoid", "silu", "hardswish", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Activation:
    """`kind` is clamp, leaky_relu or one of PLAIN_ACTIVATIONS. A clamp's missing bound is None."""

    kind: str
    low: float | None = None
    high: float | None = None
    slope: float | None = None

    def of(self, x: Expr) -> Expr:
        if self.kind == "clamp":
            low, high = -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high
            return apply("clamp", x, low, high)
        return apply(self.kind, x) if self.slope is None else apply("prelu", x, self.slope)


def split_activation(result: Expr) -> tuple[Expr, Activation | None]:
    """The activation that an expression ends with, if any, after what it is applied to."""
    numbers = [operand.value for operand in result.operands[1:] if operand.function == CONSTANT]
    if result.function in PLAIN_ACTIVATIONS:
        return result.operands[0], Activation(result.function)
    if result.function == "prelu" and numbers and result.dtype == F32 and math.isfinite(numbers[0]):
        return result.operands[0], Activation("leaky_relu", slope=numbers[0])
    if result.function == "clamp" and len(numbers) == 2 and numbers[0] < math.inf and numbers[1] > -math.inf:
        return result.operands[0], Activation("clamp", *(None if math.isinf(bound) else bound for bound in numbers))
    return result, None


@dataclass(frozen=True)
class Addend:
    """An input that is scaled and added to the result.

    It lies along the output axis at position `axis`, as a bias does, or else broadcasts by NumPy's rule.
    """

    name: str
    scale: float = 1.0
    axis: int | None = None


@dataclass(frozen=True)
class Requantization:
    """Takes an int32 sum to 8 bits: a Q31 multiplier and a shift, for the tensor or per position along `axis`."""

    multipliers: tuple[int, ...]
    shifts: tuple[int, ...]
    axis: int
    zero_point: int
    low: int
    high: int


@dataclass(frozen=True)
class Epilogue:
    """An expression of RESULT and of the problem's inputs and tables.

    Only `depthwise_conv2d` ends with a `requantization`, whose numbers are part of its released config ids.
    """

    expression: Expr = load(RESULT)  # noqa: RUF009 (expressions are immutable)
    #: The inputs that lie along one axis of the output, with its position from the end. The others broadcast.
    axes: tuple[tuple[str, int], ...] = ()
    requantization: Requantization | None = None

    @classmethod
    def of(
        cls,
        scale: float = 1.0,
        addends: Sequence[Addend] = (),
        activation: Activation | None = None,
        requantization: Requantization | None = None,
    ) -> "Epilogue":
        """activation(scale * result + addends), which is what the arguments of a call can say."""
        dtype = S32 if requantization else F32
        result = _scaled(load(RESULT, dtype), scale)
        for addend in addends:
            result += _scaled(load(addend.name, dtype), addend.scale)
        axes = tuple((addend.name, addend.axis) for addend in addends if addend.axis is not None)
        return cls(activation.of(result) if activation else result, axes, requantization)

    def then(self, later: Expr) -> "Epilogue":
        """This epilogue followed by an expression, which reads its value as RESULT."""
        return replace(self, expression=substituted([later], {RESULT: self.expression})[0])

    @property
    def operands(self) -> list[str]:
        return [name for name in loads_of([self.expression]) if name != RESULT]

    @property
    def activation(self) -> Activation | None:
        return split_activation(self.expression)[1]

    @property
    def saturates(self) -> bool:
        """Whether its activation bounds the results on both sides, however large the sums are."""
        own = self.activation
        return own is not None and (own.kind == "sigmoid" or None not in (own.low, own.high))

    def aligned(self, inputs: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """The operands among the inputs, in shapes that broadcast with the output's."""
        axes = dict(self.axes)
        return {
            name: inputs[name].reshape(-1, *[1] * (-1 - axes[name])) if name in axes else inputs[name]
            for name in self.operands
        }

    def apply(self, result: HostArray, inputs: Mapping[str, HostArray]) -> HostArray:
        """The reference, but for the requantization."""
        return evaluate([self.expression], {RESULT: result, **self.aligned(inputs)})[0]

    def to_json(self) -> dict[str, Any]:
        """What `of` can make is written as its arguments, as in format version 1, so a call keeps its config id."""
        steps = self.requantization and asdict(self.requantization)
        general = {"expression": expression.to_json([self.expression]), "axes": dict(self.axes)}
        return {**(self.as_arguments() or general), "requantization": steps}

    def as_arguments(self) -> dict[str, Any] | None:
        """None if no call can ask for this epilogue."""
        if self.expression.dtype != F32 and self.requantization is None:
            return None
        rest, activation = split_activation(self.expression)
        addends: list[dict[str, Any]] = []
        while rest.function == "add" and (term := _name_and_scale(rest.operands[1])) and term[0] != RESULT:
            addends.insert(0, asdict(Addend(*term, dict(self.axes).get(term[0]))))
            rest = rest.operands[0]
        first = _name_and_scale(rest)
        if first is None or first[0] != RESULT:
            return None
        return {"scale": first[1], "addends": addends, "activation": activation and asdict(activation)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Epilogue":
        if steps := data["requantization"]:
            steps = Requantization(**{**steps, **{name: tuple(steps[name]) for name in ("multipliers", "shifts")}})
        if "expression" in data:
            return cls(expression.from_json(data["expression"])[0], tuple(data["axes"].items()), steps)
        activation = data["activation"] and Activation(**data["activation"])
        return cls.of(data["scale"], [Addend(**addend) for addend in data["addends"]], activation, steps)


def _scaled(x: Expr, scale: float) -> Expr:
    return x if scale == 1 else x * scale


def _name_and_scale(term: Expr) -> tuple[str, float] | None:
    if term.function == LOAD:
        return term.value, 1.0
    if term.function == "mul" and [operand.function for operand in term.operands] == [LOAD, CONSTANT]:
        name, scale = (operand.value for operand in term.operands)
        return (name, scale) if math.isfinite(scale) else None
    return None
