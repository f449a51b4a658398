"""What the 8-bit forms of `gemm` and the convolutions share: their arguments, their reference and their test data.

Such a problem's kernels make the exact int32 sum, less the zero points. Its epilogue does all the rest.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kernwright.core.accuracy import spread
from kernwright.core.dtypes import F32, QUANTIZED, S32, DType, HostArray
from kernwright.core.epilogue import INPUT_ZERO, RESULT, WEIGHT_ZERO, Activation, Epilogue
from kernwright.core.errors import invalid
from kernwright.core.expression import Expr, evaluate, load
from kernwright.core.problem import Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, choice
from kernwright.operators.common.quantization import ROUNDINGS, Quantization, parse_quantization, requantized

#: More than the relative error of any one function on any device.
_ROUNDING = 2e-6
_SAMPLED = 256


def is_integer(problem: Problem) -> bool:
    return problem.first_input.dtype in QUANTIZED and problem.epilogue.requantization is None


def refuse_quants(name: str, spec: TensorSpec, quants: Mapping[str, Any], rounding: Any) -> None:
    """For a call on floats."""
    choice("rounding", rounding, ROUNDINGS)
    if given := next((name for name, value in quants.items() if value is not None), None):
        raise invalid(given, quants[given], f"None, since {name} is {spec.dtype.name} and not uint8 or int8")


def longest_depth(*operands: tuple[DType, int | None]) -> int:
    """The most products whose sum always fits in an int32. An operand is a type and its zero point, None if unknown."""
    ends = ((np.iinfo(dtype), zero) for dtype, zero in operands)
    return (2**31 - 1) // math.prod(255 if zero is None else max(own.max - zero, zero - own.min) for own, zero in ends)


class ProductOp(Op):
    """An operator that sums products of its first two tensors, which may have 8 bits. The third is a bias."""

    @abstractmethod
    def depth(self, problem: Problem) -> int:
        """The products in each sum."""

    @abstractmethod
    def channel_axes(self, problem: Problem) -> tuple[int, int]:
        """Where the output's channels are in the weights and in the output, counted from the end."""

    @abstractmethod
    def plain_reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        """Where `is_integer` is false. It sums in float64, and so is exact for whole numbers too."""

    def flops(self, problem: Problem) -> int:
        return 2 * self.depth(problem) * problem.output.size

    def input_dtype(self, name: str, dtype: DType) -> DType:
        return S32 if name == self.tensors[2] and dtype in QUANTIZED else dtype

    def quantized(
        self, shapes: Problem, quants: Mapping[str, Any], activation: Activation | None, rounding: Any
    ) -> Problem:
        """A public call's problem, given one with its tensors. `quants` are its three arguments of that kind."""
        (x, weights, *_), (x_name, weights_name, y_name) = shapes.inputs.values(), quants
        rounding, axis = choice("rounding", rounding, ROUNDINGS), self.channel_axes(shapes)[1]

        def parsed(name: str, dtype: DType, channels: int = 1) -> Quantization:
            is_needless = quants[name] is None and quants[y_name] is None
            return parse_quantization(name, (1.0, 0) if is_needless else quants[name], dtype, channels)

        of_x, of_weights = parsed(x_name, x.dtype), parsed(weights_name, weights.dtype, shapes.output.shape[axis])
        # With an 8-bit result the input's zero point is there even if it is 0, so that all such layers are alike.
        zeros = {INPUT_ZERO: of_x.zero_point} if of_x.zero_point or quants[y_name] is not None else {}
        zeros |= {WEIGHT_ZERO: of_weights.zero_point} if of_weights.zero_point else {}
        problem = self._summing(replace(shapes, tables={name: np.array([own], S32) for name, own in zeros.items()}))
        self.check_depth(problem, of_x.zero_point, of_weights.zero_point)
        if quants[y_name] is None:
            if activation:
                raise invalid("activation", activation.kind, f"None, since without {y_name} the result is an int32 sum")
            return problem
        all_three = of_x, of_weights, parsed(y_name, x.dtype)
        expression, tables = requantized(problem.epilogue.expression, all_three, activation, x.dtype, rounding)
        axes = (*problem.epilogue.axes, *((name, axis) for name, table in tables.items() if table.size > 1))
        output, epilogue = TensorSpec(problem.output.shape, x.dtype), Epilogue(expression, axes)
        return replace(problem, output=output, epilogue=epilogue, tables={**problem.tables, **tables})

    def with_zero_tensors(
        self, shapes: Problem, input_zero: TensorSpec | None, weight_zero: TensorSpec | None
    ) -> Problem:
        """A network's problem, whose zero points may be computed as it runs."""
        channels = shapes.output.shape[self.channel_axes(shapes)[1]]
        zeros = {name: spec for name, spec in ((INPUT_ZERO, input_zero), (WEIGHT_ZERO, weight_zero)) if spec}
        for name, spec in zeros.items():
            check_dtype(name, spec, [S32])
            if spec.shape not in ((1,), (channels if name == WEIGHT_ZERO else 1,)):
                more = ", or one for each output channel" * (name == WEIGHT_ZERO)
                raise invalid(f"the shape of the {name.replace('_', ' ')} point", spec.shape, f"one value{more}")
        problem = self._summing(replace(shapes, inputs={**shapes.inputs, **zeros}))
        self.check_depth(problem, *(None if name in zeros else 0 for name in (INPUT_ZERO, WEIGHT_ZERO)))
        return problem

    def _summing(self, problem: Problem) -> Problem:
        total, bias, axis = load(RESULT, S32), self.tensors[2], self.channel_axes(problem)[1]
        for name in self.tensors[:2]:
            check_dtype(name, problem.inputs[name], QUANTIZED)
        if bias in problem.inputs:
            check_dtype(bias, problem.inputs[bias], [S32])
            total += load(bias, S32)
        specs = {name: spec for name, spec in problem.specs.items() if name in (bias, WEIGHT_ZERO)}
        axes = tuple((name, axis) for name, spec in specs.items() if spec.ndim == 1 and spec.size > 1)
        return replace(problem, output=TensorSpec(problem.output.shape, S32), epilogue=Epilogue(total, axes))

    def check_depth(self, problem: Problem, *zeros: int | None) -> None:
        longest = longest_depth(*zip((problem.inputs[name].dtype for name in self.tensors[:2]), zeros, strict=True))
        if self.depth(problem) > longest:
            expected = f"at most {longest} for these types and zero points, since a longer sum could overflow int32"
            raise invalid("the depth of the product", self.depth(problem), expected)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        if not is_integer(problem):
            return self.plain_reference(problem, inputs)
        return finished(problem, self._sums(problem, inputs), inputs)

    def _sums(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        arrays, (x, weights) = {**problem.tables, **inputs}, self.tensors[:2]
        weight_zero = np.reshape(arrays.get(WEIGHT_ZERO, 0), (-1, *[1] * (-1 - self.channel_axes(problem)[0])))
        centred = {
            x: arrays[x].astype(F32) - arrays.get(INPUT_ZERO, 0),
            weights: arrays[weights].astype(F32) - weight_zero,
        }
        specs = {name: TensorSpec(array.shape, F32) for name, array in centred.items()}
        plain = replace(problem, inputs=specs, output=TensorSpec(problem.output.shape, S32), epilogue=Epilogue())
        return self.plain_reference(plain, centred)

    def slack(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Any:
        """The sums and a call's own rounding are exact. What a network fuses in may round a near tie either way."""
        if not is_integer(problem):
            return super().slack(problem, inputs)
        if problem.tables:
            return None
        sums = self._sums(problem, inputs)
        runs = (finished(problem, sums, inputs, seed, way * _ROUNDING) for seed in (0, 1, 2) for way in (-1, 1))
        return [spread(finished(problem, sums, inputs), *runs)]

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Where the output saturates, a wrong kernel looks right. So each size is chosen for the sums to show."""
        if not is_integer(problem):
            return super().tuning_inputs(problem, rng)
        sizes = {"": 255.0, **{name: 1.0 for name, spec in problem.inputs.items() if spec.dtype.kind == "f"}}
        for name in [*sizes][1:] * 2 or [""]:
            options = [10.0**-power for power in range(-2, 8)] if name else [255.0, 64.0, 16.0, 4.0, 1.0]
            sizes[name] = max(options, key=lambda size: self._visible_share(problem, {**sizes, name: size}))
        return self._drawn(problem, problem.inputs, sizes, rng)

    def _drawn(
        self, problem: Problem, specs: Mapping[str, TensorSpec], sizes: Mapping[str, float], rng: np.random.Generator
    ) -> dict[str, HostArray]:
        """`sizes` has the magnitude of each float input, and under "" how far the operands stray from their zeros."""
        ranges, reach = dict[str, tuple[float, float]](), sizes[""]
        for name, zero in zip(self.tensors, (INPUT_ZERO, WEIGHT_ZERO), strict=False):
            centre = int(problem.tables[zero][0]) if zero in problem.tables else 0
            middle = 128 * (problem.inputs[name].dtype.kind == "u")
            ranges.update({name: (centre - reach, centre + reach), zero: (middle - 40, middle + 40)})
        usual = _usual_sum(reach, self.depth(problem))
        ranges |= {name: (size / 2, size) for name, size in sizes.items()}
        return {name: random_array(spec, rng, *ranges.get(name, (-usual, usual))) for name, spec in specs.items()}

    def _visible_share(self, problem: Problem, sizes: Mapping[str, float]) -> float:
        """The share of the outputs that a slightly wrong sum would change."""
        rng, operands = np.random.default_rng(0), problem.epilogue.operands
        specs = {name: TensorSpec(_SAMPLED, spec.dtype) for name, spec in problem.inputs.items() if name in operands}
        arrays = {name: np.resize(table, _SAMPLED) for name, table in problem.tables.items()}
        arrays |= self._drawn(problem, specs, sizes, rng)
        usual = _usual_sum(sizes[""], self.depth(problem))
        sums = rng.normal(0, usual, _SAMPLED)
        right, wrong = (
            evaluate([problem.epilogue.expression], {**arrays, RESULT: own.astype(S32)})[0]
            for own in (sums, sums + usual / 8 + 1)
        )
        return float(np.mean(~np.isclose(right, wrong, rtol=1e-3, equal_nan=True)))

    def example_tensors(self, arguments: Mapping[str, Any], pick: Pick) -> dict[str, TensorSpec]:
        """Those of an example on floats, as integers."""
        types = zip(self.tensors, (pick(QUANTIZED), pick(QUANTIZED), S32), strict=False)
        return {name: TensorSpec(arguments[name].shape, dtype) for name, dtype in types if arguments[name]}

    @staticmethod
    def example_zeros(pick: Pick, channels: int) -> dict[str, TensorSpec | None]:
        one = TensorSpec(1, S32)
        return {INPUT_ZERO: pick((None, one, one)), WEIGHT_ZERO: pick((None, one, TensorSpec(channels, S32)))}

    def example_quants(self, pick: Pick, names: tuple[str, ...], channels: int) -> dict[str, Any]:
        """The arguments that make an example a quantized one."""
        scale = pick((0.002, 3.0, [0.001 * (1 + channel % 7) for channel in range(channels)]))
        quants = (0.5, pick((0, 100))), (scale, pick((0, 7))), pick((None, (0.25, 9), (0.25, 9)))
        activation = pick((None, "relu", "relu6")) if quants[2] else None
        return {**dict(zip(names, quants, strict=True)), "activation": activation, "rounding": pick(ROUNDINGS)}


def _usual_sum(reach: float, depth: int) -> float:
    return min(reach, 128) ** 2 * math.sqrt(depth) / 3 + 1


def finished(
    problem: Problem, sums: HostArray, inputs: Mapping[str, HostArray], seed: int = 0, error: float = 0
) -> HostArray:
    """The epilogue with each step rounded to f32, as ONNX defines it. `error` disturbs what is not a whole number."""
    rng = np.random.default_rng(seed)

    def rounded(node: Expr, value: HostArray) -> HostArray:
        if node.dtype != F32:
            return value
        if error and node.operands:
            value = np.where(value == np.rint(value), value, value * (1 + error * (rng.choice((-1, 1)) if seed else 1)))
        return value.astype(F32).astype(np.float64)

    arrays = {RESULT: sums, **problem.epilogue.aligned({**problem.tables, **inputs})}
    [values] = evaluate([problem.epilogue.expression], arrays, disturb=rounded)
    return np.broadcast_to(values, problem.output.shape).astype(F32 if values.dtype.kind == "f" else values.dtype)
