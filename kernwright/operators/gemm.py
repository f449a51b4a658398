"""General matrix product."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.integers import integer_algorithms
from kernwright.algorithms.matmul.matvec import matrix_vector
from kernwright.algorithms.matmul.method import ByMethod
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.units import matrix_units
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, QUANTIZED, S32, HostArray
from kernwright.core.epilogue import INPUT_ZERO, WEIGHT_ZERO, Addend, Epilogue
from kernwright.core.errors import invalid
from kernwright.core.problem import UNREAD, Algorithm, Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import arithmetic_params, check_dtype, flag, real, require
from kernwright.operators.common.images import EDGES
from kernwright.operators.common.integers import ProductOp, is_integer, refuse_quants
from kernwright.operators.panels import batch_axes


class Gemm(ProductOp):
    """Multiplies matrices: alpha * op(a) @ op(b) + beta * c."""

    name = "gemm"
    usage = "--a 1024x1280 --b 1280x1000 --constant b"
    tensors: tuple[str, ...] = ("a", "b", "c")
    in_place: tuple[str, ...] = ("c",)
    packable: tuple[str, ...] = ("a", "b")
    takes_epilogue = is_product = True
    addend, wide_inputs = "c", ("c",)
    broadcasts: ClassVar = {"a": slice(-2), "b": slice(-2), "c": slice(None)}

    def problem(
        self,
        a: TensorSpec,
        b: TensorSpec,
        c: TensorSpec | None = None,
        *,
        alpha: Any = 1.0,
        beta: Any = 1.0,
        trans_a: Any = False,
        trans_b: Any = False,
        activation: Any = None,
        a_quant: Any = None,
        b_quant: Any = None,
        output_quant: Any = None,
        rounding: Any = "tflite",
        arithmetic: Any = "f32",
    ) -> Problem:
        problem = self._shaped(a, b, c if real("beta", beta) else None, trans_a, trans_b)
        params = {**problem.params, **arithmetic_params(arithmetic, a.dtype), **({} if beta else {UNREAD: ("c",)})}
        quants = {"a_quant": a_quant, "b_quant": b_quant, "output_quant": output_quant}
        problem, activation = replace(problem, params=params), activations.parse_activation(activation)
        if a.dtype in QUANTIZED:
            if real("alpha", alpha) != 1 or real("beta", beta) not in (0, 1):
                raise invalid("alpha and beta", (alpha, beta), f"1, since a is {a.dtype.name}")
            return self.quantized(problem, quants, activation, rounding)
        check_dtype("b", b, [a.dtype])
        refuse_quants("a", a, quants, rounding)
        if "c" in problem.inputs:
            check_dtype("c", problem.inputs["c"], [a.dtype, F32])
        addends = [Addend("c", float(beta))] * ("c" in problem.inputs)
        return replace(problem, epilogue=Epilogue.of(real("alpha", alpha), addends, activation))

    def _shaped(self, a: TensorSpec, b: TensorSpec, c: TensorSpec | None, trans_a: Any, trans_b: Any) -> Problem:
        params: dict[str, Any] = {"trans_a": flag("trans_a", trans_a), "trans_b": flag("trans_b", trans_b)}
        (m, k), (depth, n) = _matrix("a", a, params["trans_a"]), _matrix("b", b, params["trans_b"])
        check_dtype("a", a, (*FLOATS, *QUANTIZED))
        if k != depth:
            side = "columns" if params["trans_b"] else "rows"
            raise invalid(
                "the shape of b", b.shape, f"{k} {side}, to match a {a.shape} with trans_a={params['trans_a']}"
            )
        batches = _broadcast("b", b, a.shape[:-2], b.shape[:-2], f"batch axes that broadcast with those of a {a.shape}")
        inputs, shape = {"a": a, "b": b}, (*batches, m, n)
        if c is not None:
            expected = f"one that broadcasts to the product's, {shape}"
            shape = _broadcast("c", c, shape, c.shape, expected)
            if shape[-2:] != (m, n):
                raise invalid("the shape of c", c.shape, expected)
            inputs["c"] = c
        return Problem(self, inputs, TensorSpec(shape, a.dtype), params)

    def depth(self, problem: Problem) -> int:
        return _matrix("a", problem.inputs["a"], problem.params["trans_a"])[1]

    def channel_axes(self, problem: Problem) -> tuple[int, int]:
        return -2 if problem.params["trans_b"] else -1, -1

    def plain_reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        a, b = (inputs[name].astype(np.float64) for name in "ab")
        a, b = (x.swapaxes(-1, -2) if problem.params[f"trans_{name}"] else x for name, x in (("a", a), ("b", b)))
        with np.errstate(all="ignore"):
            result = np.broadcast_to(problem.epilogue.apply(a @ b, inputs), problem.output.shape)
            return result.astype(S32 if problem.output.dtype == S32 else F32)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        product = _product(problem)
        if is_integer(problem):
            return integer_algorithms(product, device, "c")
        direct = ByMethod("direct", RegisterTiles(), product)
        packed = ByMethod("packed", RegisterTiles(("left", "right")), product)
        packed_b = ByMethod("packed_b", RegisterTiles(("right",)), product)
        # A copy of b pays once enough rows read it, and at once if it is made only once or undoes a transpose.
        _, m, n, k = product.sizes
        strided = product.view_axis(product.right, "n")[1] != 1
        pays = "b" in problem.constants or strided or (m >= 32 and not knobs.lockstep(device))
        large = min(m, n, k) >= 512 and not knobs.lockstep(device)
        registers = (
            [packed, packed_b, direct] if large else [packed_b, direct, packed] if pays else [direct, packed_b, packed]
        )
        blocks = [
            ByMethod("blocks", LocalBlocks(), product),
            ByMethod("pipelined_blocks", LocalBlocks(pipelined=True), product),
        ]
        units = [ByMethod(name, method, product) for name, method in matrix_units().items()]
        # A CPU reads panels faster than any other form of the matrix, so they come first where they cost nothing.
        if "b" in problem.constants and not knobs.lockstep(device) and n >= m:
            return [*registers, *matrix_vector(product, device)]
        return [*matrix_vector(product, device), *units, *blocks, *registers]

    def tags(self, problem: Problem) -> Sequence[str]:
        transposes = "".join("nt"[problem.params[name]] for name in ("trans_a", "trans_b"))
        return [f"n{problem.output.shape[-1]}", transposes, activations.activation_tag(problem.epilogue.activation)]

    def kinship(self, problem: Problem) -> Any:
        return [problem.first_input.dtype.name, self.tags(problem)[1], problem.constants]

    def example(self, pick: Pick) -> dict[str, Any]:
        arguments = self._float_example(pick)
        if pick((True, True, True, False)):
            return arguments
        quants = self.example_quants(pick, ("a_quant", "b_quant", "output_quant"), self._columns(arguments))
        return {**self._in_bytes(arguments, pick), **quants}

    @staticmethod
    def _columns(arguments: Mapping[str, Any]) -> int:
        return _matrix("b", arguments["b"], arguments["trans_b"])[1]

    def _in_bytes(self, arguments: Mapping[str, Any], pick: Pick) -> dict[str, Any]:
        return {**self.example_tensors(arguments, pick), **{name: arguments[name] for name in ("trans_a", "trans_b")}}

    def _float_example(self, pick: Pick) -> dict[str, Any]:
        dtype, trans_a, trans_b = pick(FLOATS), pick((False, True)), pick((False, True))
        m, n, k = (pick((*EDGES, 63, 64, 65, 127, 128, 129, 264)) for _ in "mnk")
        of_a, of_b = pick((((), ()), ((), ()), ((2,), ()), ((2, 1), (3,))))
        return {
            "a": TensorSpec((*of_a, k, m) if trans_a else (*of_a, m, k), dtype),
            "b": TensorSpec((*of_b, n, k) if trans_b else (*of_b, k, n), dtype),
            "c": pick((None, TensorSpec((m, n), dtype), TensorSpec(n, dtype), TensorSpec((m, 1), dtype))),
            "alpha": pick((1.0, 0.125)),
            "beta": pick((1.0, -0.5, 0.0)),
            "trans_a": trans_a,
            "trans_b": trans_b,
            "activation": pick(activations.EXAMPLES),
            "arithmetic": pick(("f32", "f16")),
        }


class IntegerGemm(Gemm):
    """The exact int32 product of 8-bit matrices, with zero points that are tensors."""

    name = "integer_gemm"
    tensors = ("a", "b", "c", INPUT_ZERO, WEIGHT_ZERO)
    packable = tensors[1:]
    in_place, addend = (), ""

    def problem(  # type: ignore[override]
        self,
        a: TensorSpec,
        b: TensorSpec,
        c: TensorSpec | None = None,
        input_zero: TensorSpec | None = None,
        weight_zero: TensorSpec | None = None,
        *,
        trans_a: Any = False,
        trans_b: Any = False,
    ) -> Problem:
        return self.with_zero_tensors(self._shaped(a, b, c, trans_a, trans_b), input_zero, weight_zero)

    def example(self, pick: Pick) -> dict[str, Any]:
        arguments = self._float_example(pick)
        return {**self._in_bytes(arguments, pick), **self.example_zeros(pick, self._columns(arguments))}


def _matrix(name: str, spec: TensorSpec, transposed: bool) -> tuple[int, int]:
    if require(name, spec).ndim < 2:
        raise invalid(f"the shape of {name}", spec.shape, "a matrix, with or without leading batch axes")
    rows, columns = spec.shape[-2:]
    return (columns, rows) if transposed else (rows, columns)


def _broadcast(
    name: str, spec: TensorSpec, one: tuple[int, ...], other: tuple[int, ...], expected: str
) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(one, other)
    except ValueError:
        raise invalid(f"the shape of {name}", spec.shape, expected) from None


def _product(problem: Problem) -> Product:
    batches = batch_axes(problem.output.ndim)

    def operand(name: str, axes: str) -> Operand:
        spec = problem.inputs[name]
        view = View.of(name, spec, [*batch_axes(spec.ndim), *(axes[::-1] if problem.params[f"trans_{name}"] else axes)])
        return Operand(
            replace(view, axes={key: axis for key, axis in view.axes.items() if key in axes or axis.extent != 1})
        )

    left, right = operand("a", "mk"), operand("b", "kn")
    *counts, m, n = problem.output.shape
    outputs = output_views(problem, [*batches, "m", "n"])
    depth = {"k": left.view.axes["k"].extent}
    extents = dict(zip(batches, counts, strict=True))
    return Product(extents, {"m": m}, {"n": n}, depth, left, right, outputs, problem.epilogue, problem.allows_half)
