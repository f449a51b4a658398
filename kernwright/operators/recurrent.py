"""The recurrences of ONNX's LSTM and GRU. The projections of the inputs are a gemm that comes before."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from kernwright.algorithms.recurrence import HIDDEN, Recurrence, Stage, projection, recurrent_sum
from kernwright.algorithms.recurrence_plans import recurrence_algorithms
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, S32, DType, HostArray
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, apply, load
from kernwright.core.problem import Algorithm, MultiOutputOp, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import (
    LARGEST_INTEGER,
    check_dtype,
    check_shape,
    choice,
    flag,
    not_negative,
    plain,
    require,
)
from kernwright.operators.common.images import EDGES

Function = Callable[[Expr], Expr]

#: For each direction of the weights, whether it runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS: dict[str, Function] = {
    "sigmoid": lambda x: apply("sigmoid", x),
    "tanh": lambda x: apply("tanh", x),
    "relu": lambda x: apply("clamp", x, 0, math.inf),
    "softplus": lambda x: apply("softplus", x),
    "softsign": lambda x: x / (1 + abs(x)),
    "hard_sigmoid": lambda x: apply("clamp", 0.2 * x + 0.5, 0, 1),
}
_UNBOUNDED = {"relu", "softplus"}


class RecurrentOp(MultiOutputOp):
    """x is (T, B, D, gates * H) and the weights are (D, H, gates * H). The outputs are y and the last states."""

    has_layout = False
    gates: int
    #: The inputs that are first states. Each has an output for its last value.
    states: tuple[str, ...]
    #: The inputs that hold constants of the cell, with a name for each H of them.
    vectors: ClassVar[Mapping[str, tuple[str, ...]]]
    default_activations: tuple[str, ...]
    #: The parameter that chooses between the cell's two forms.
    option: str

    @abstractmethod
    def stages(self, problem: Problem, functions: Sequence[Function], clipped: Function) -> list[Stage]:
        """One step of one direction, given its activations."""

    def recurrence(self, problem: Problem) -> Recurrence:
        params, count = problem.params, len(self.default_activations)
        functions = [_ACTIVATIONS[name] for name in params["activations"]]

        def clipped(x: Expr) -> Expr:
            return x if params["clip"] is None else apply("clamp", x, -params["clip"], params["clip"])

        cells = [self.stages(problem, functions[at : at + count], clipped) for at in range(0, len(functions), count)]
        vectors = {name: parts for name, parts in self.vectors.items() if name in problem.inputs}
        return Recurrence(problem, cells, _DIRECTIONS[params["direction"]], self.states, vectors)

    def references(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]:
        return self.recurrence(problem).evaluate(inputs)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        return recurrence_algorithms(self.recurrence(problem), device)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"h{problem.output.shape[-1]}", problem.params["direction"]]

    def kinship(self, problem: Problem) -> Any:
        return [problem.first_input.dtype.name, problem.params[self.option]]

    def flops(self, problem: Problem) -> int:
        return 2 * problem.first_input.size * problem.output.shape[-1]

    def input_dtype(self, name: str, dtype: DType) -> DType:
        return S32 if name == "lengths" else dtype

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Values are small enough that the state forgets: otherwise it would grow, or rounding errors would."""
        steps, _, _, size = problem.output.shape
        reach = 0.1 if _UNBOUNDED & set(problem.params["activations"]) else 1.0
        reaches = {"weights": reach / math.sqrt(max(size, 4)), "peepholes": reach / 4}
        inputs = {}
        for name, spec in problem.inputs.items():
            limit = reaches.get(name, reach)
            inputs[name] = random_array(spec, rng, *((-1, steps + 1) if name == "lengths" else (-limit, limit)))
        if "lengths" in inputs:
            inputs["lengths"][0] = steps
        return inputs

    def example(self, pick: Pick) -> dict[str, Any]:
        dtype, direction = pick(FLOATS), pick(list(_DIRECTIONS))
        steps, batch, size, count = pick((1, 2, 5)), pick((1, 2, 3, 9)), pick(EDGES), len(_DIRECTIONS[direction])
        optional = {
            **dict.fromkeys(self.states, TensorSpec((count, batch, size), dtype)),
            **{name: TensorSpec((count, len(own) * size), pick((dtype, F32))) for name, own in self.vectors.items()},
            "lengths": TensorSpec(batch, S32),
            "activations": tuple(pick(list(_ACTIVATIONS)) for _ in self.default_activations * count),
            "clip": 0.7,
            self.option: True,
        }
        return {
            "x": TensorSpec((steps, batch, count, self.gates * size), dtype),
            "weights": TensorSpec((count, size, self.gates * size), dtype),
            "direction": direction,
            **{name: value for name, value in optional.items() if pick((True, False))},
        }

    def _problem(
        self, tensors: Sequence[TensorSpec | None], direction: Any, activations: Any, clip: Any, option: Any
    ) -> Problem:
        direction = choice("direction", direction, list(_DIRECTIONS))
        inputs = {name: spec for name, spec in zip(self.tensors, tensors, strict=True) if spec is not None}
        x, count = require("x", tensors[0]), len(_DIRECTIONS[direction])
        if x.ndim != 4 or x.shape[2] != count or x.shape[3] % self.gates or not 1 <= x.shape[0] <= LARGEST_INTEGER:
            form = f"(T, B, {count}, {self.gates} * H) for direction {direction!r}, with T from 1 to 2**24"
            raise invalid("the shape of x", x.shape, form)
        check_dtype("x", x, FLOATS)
        require("weights", tensors[1])
        steps, batch, size = *x.shape[:2], x.shape[3] // self.gates
        state = TensorSpec((count, batch, size), x.dtype)
        forms = {
            "weights": ((count, size, x.shape[3]), f"(D, H, {self.gates} * H)", [x.dtype]),
            "lengths": ((batch,), "one for each sequence", [S32]),
            **dict.fromkeys(self.states, (state.shape, "(D, B, H)", [x.dtype, F32])),
            **{
                name: ((count, len(parts) * size), f"(D, {len(parts)} * H)", [x.dtype, F32])
                for name, parts in self.vectors.items()
            },
        }
        for name, (shape, meaning, dtypes) in forms.items():
            if name in inputs:
                check_shape(name, inputs[name], shape, meaning)
                check_dtype(name, inputs[name], dtypes)
        params = {
            "direction": direction,
            "activations": _checked_activations(activations, self.default_activations * count),
            "clip": None if clip is None else not_negative("clip", clip),
            self.option: flag(self.option, option),
        }
        more = {f"last_{name}": state for name in self.states}
        return Problem(self, inputs, TensorSpec((steps, *state.shape), x.dtype), params, more_outputs=more)


def _checked_activations(value: Any, defaults: tuple[str, ...]) -> tuple[str, ...]:
    names = defaults if value is None else plain(value)
    if not isinstance(names, tuple) or len(names) != len(defaults):
        raise invalid("activations", value, f"None, or {len(defaults)} names: one for each function of each direction")
    return tuple(choice("each of activations", name, list(_ACTIVATIONS)) for name in names)


def _gate(number: int) -> Expr:
    return load(projection(number)) + load(recurrent_sum(number))


class Lstm(RecurrentOp):
    """The gates are input, output, forget and cell. x includes both biases."""

    name = "lstm"
    tensors = ("x", "weights", "hidden", "cell", "lengths", "peepholes")
    wide_inputs = ("peepholes",)
    gates, states, option = 4, (HIDDEN, "cell"), "input_forget"
    vectors: ClassVar = {"peepholes": ("peephole0", "peephole1", "peephole2")}
    default_activations = ("sigmoid", "tanh", "tanh")

    def problem(
        self,
        x: TensorSpec,
        weights: TensorSpec,
        hidden: TensorSpec | None = None,
        cell: TensorSpec | None = None,
        lengths: TensorSpec | None = None,
        peepholes: TensorSpec | None = None,
        *,
        direction: Any = "forward",
        activations: Any = None,
        clip: Any = None,
        input_forget: Any = False,
    ) -> Problem:
        tensors = x, weights, hidden, cell, lengths, peepholes
        return self._problem(tensors, direction, activations, clip, input_forget)

    def stages(self, problem: Problem, functions: Sequence[Function], clipped: Function) -> list[Stage]:
        of_gate, of_candidate, of_cell = functions
        cell = load("cell")

        def gate(number: int) -> Expr:
            peeps = "peepholes" in problem.inputs
            return of_gate(clipped(_gate(number) + load(f"peephole{number}") * cell if peeps else _gate(number)))

        kept = 1 - gate(0) if problem.params["input_forget"] else gate(2)
        updated = kept * cell + gate(0) * of_candidate(clipped(_gate(3)))
        # Results are assigned in order, so the output gate and the hidden state see the new cell.
        return [Stage(HIDDEN, range(4), {"cell": updated, HIDDEN: gate(1) * of_cell(cell)})]


class Gru(RecurrentOp):
    """The gates are update, reset and hidden. x includes every bias but the hidden gate's recurrent one, `bias`."""

    name = "gru"
    tensors = ("x", "weights", "bias", "hidden", "lengths")
    wide_inputs = ("bias",)
    gates, states, option = 3, (HIDDEN,), "linear_before_reset"
    vectors: ClassVar = {"bias": ("hidden_bias",)}
    default_activations = ("sigmoid", "tanh")

    def problem(
        self,
        x: TensorSpec,
        weights: TensorSpec,
        bias: TensorSpec | None = None,
        hidden: TensorSpec | None = None,
        lengths: TensorSpec | None = None,
        *,
        direction: Any = "forward",
        activations: Any = None,
        clip: Any = None,
        linear_before_reset: Any = False,
    ) -> Problem:
        return self._problem((x, weights, bias, hidden, lengths), direction, activations, clip, linear_before_reset)

    def stages(self, problem: Problem, functions: Sequence[Function], clipped: Function) -> list[Stage]:
        of_gate, of_candidate = functions
        update, reset = (of_gate(clipped(_gate(number))) for number in (0, 1))
        recurrent = load(recurrent_sum(2)) + load("hidden_bias") if "bias" in problem.inputs else load(recurrent_sum(2))

        def blended(update: Expr, recurrent: Expr) -> dict[str, Expr]:
            candidate = of_candidate(clipped(load(projection(2)) + recurrent))
            return {HIDDEN: (1 - update) * candidate + update * load(HIDDEN)}

        if problem.params["linear_before_reset"]:
            return [Stage(HIDDEN, range(3), blended(update, reset * recurrent))]
        return [
            Stage(HIDDEN, range(2), {"update": update, "reset_hidden": reset * load(HIDDEN)}),
            Stage("reset_hidden", range(2, 3), blended(load("update"), recurrent)),
        ]
