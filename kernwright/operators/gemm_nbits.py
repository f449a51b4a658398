"""A matrix product with weights of 4 or 8 bits, as onnxruntime's MatMulNBits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.method import ByMethod
from kernwright.algorithms.matmul.nbits import PackedDots, PackedWeights
from kernwright.algorithms.matmul.packed_tensor_cores import PackedTensorCores
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.view import View, merge_where_possible
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32, FLOATS, U8, DType, HostArray
from kernwright.core.epilogue import Addend, Epilogue
from kernwright.core.errors import invalid
from kernwright.core.problem import Algorithm, Op, Pick, Problem
from kernwright.core.sampling import random_array
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common import activations
from kernwright.operators.common.arguments import arithmetic_params, check_dtype, check_shape, integer, require
from kernwright.operators.common.images import EDGES
from kernwright.operators.common.quantization import unpacked
from kernwright.operators.panels import batch_axes

#: From this many rows on, it pays to decode each weight into local memory, once for a whole block of them.
_MANY_ROWS = 24
#: The weights that the reference holds as floats at a time.
_CHUNK_ELEMENTS = 2**22


class GemmNbits(Op):
    """Multiplies by a matrix of 4- or 8-bit weights, which have a scale for each block of the depth."""

    name = "gemm_nbits"
    usage = "--a 1x4096 --weights 4096x128x16 --scales 4096x128"
    tensors = ("a", "weights", "scales", "zero_points", "bias")
    takes_epilogue = is_product = True
    wide_inputs = ("scales", "zero_points", "bias")

    def problem(
        self,
        a: TensorSpec,
        weights: TensorSpec,
        scales: TensorSpec,
        zero_points: TensorSpec | None = None,
        bias: TensorSpec | None = None,
        *,
        bits: Any = 4,
        block: Any = 32,
        activation: Any = None,
        arithmetic: Any = "f32",
    ) -> Problem:
        bits, block = checked_packing(bits, block)
        check_dtype("a", require("a", a), FLOATS)
        check_dtype("weights", require("weights", weights), [U8])
        check_dtype("scales", require("scales", scales), [a.dtype, F32])
        if not a.ndim:
            raise invalid("the shape of a", a.shape, "(..., K)")
        n, blocks = (*weights.shape, 0)[0], ceil_div(a.shape[-1], block)
        check_shape(
            "weights", weights, (n, blocks, block * bits // 8), f"(N, ceil(K/block), block*bits/8) for a {a.shape}"
        )
        check_shape("scales", scales, (n, blocks), "one value for each block")
        inputs = {"a": a, "weights": weights, "scales": scales}
        if zero_points is not None:
            check_dtype("zero_points", zero_points, [U8, a.dtype, F32])
            across = ceil_div(blocks * bits, 8) if zero_points.dtype == U8 else blocks
            check_shape("zero_points", zero_points, (n, across), "one value for each block, packed if it is uint8")
            inputs["zero_points"] = zero_points
        if bias is not None:
            check_shape("bias", bias, (n,), "one value for each column")
            check_dtype("bias", bias, [a.dtype, F32])
            inputs["bias"] = bias
        # Half arithmetic is allowed, as for every product, but no kernel makes use of it.
        arithmetic_params(arithmetic, a.dtype)
        addends = [Addend("bias", axis=-1)] * (bias is not None)
        epilogue = Epilogue.of(addends=addends, activation=activations.parse_activation(activation))
        return Problem(self, inputs, TensorSpec((*a.shape[:-1], n), a.dtype), {"bits": bits, "block": block}, epilogue)

    def reference(self, problem: Problem, inputs: Mapping[str, HostArray]) -> HostArray:
        a, sums = inputs["a"].astype(np.float64), np.empty(problem.output.shape)
        step = max(_CHUNK_ELEMENTS // max(a.shape[-1], 1), 1)
        with np.errstate(all="ignore"):
            for columns in (slice(first, first + step) for first in range(0, sums.shape[-1], step)):
                sums[..., columns] = a @ _decoded(problem, inputs, columns)[:, : a.shape[-1]].T
            return problem.epilogue.apply(sums, inputs).astype(F32)

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        weights = _packed(problem, device)
        product = _product(problem, weights)
        dots = ByMethod("dots", PackedDots(weights), product)
        if weights.units.packs is None:
            return [dots]
        blocks = ByMethod("blocks", LocalBlocks(), product)
        if product.sizes[1] >= _MANY_ROWS:
            return [blocks, dots]
        tensor_cores = ByMethod("tensor_cores", PackedTensorCores(weights), product)
        return [tensor_cores, dots, *[blocks] * (product.sizes[1] > 4)]

    def tags(self, problem: Problem) -> Sequence[str]:
        packing = f"w{problem.params['bits']}b{problem.params['block']}"
        return [f"n{problem.output.shape[-1]}", packing, activations.activation_tag(problem.epilogue.activation)]

    def flops(self, problem: Problem) -> int:
        return 2 * problem.output.size * problem.first_input.shape[-1]

    def input_dtype(self, name: str, dtype: DType) -> DType:
        return U8 if name in ("weights", "zero_points") else dtype

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        levels = 2 ** problem.params["bits"]
        # Sums of about 1, as an epilogue expects.
        scale = 4 / levels / math.sqrt(max(problem.first_input.shape[-1], 1))
        inputs = super().tuning_inputs(problem, rng)
        inputs["scales"] = random_array(problem.inputs["scales"], rng, -scale, 2 * scale)
        if "zero_points" in inputs and inputs["zero_points"].dtype != U8:
            inputs["zero_points"] = random_array(problem.inputs["zero_points"], rng, 0, levels)
        return inputs

    def example(self, pick: Pick) -> dict[str, Any]:
        dtype, bits, block = pick(FLOATS), pick((4, 4, 8)), pick((16, 32, 32, 128))
        n, k = pick((*EDGES, 64, 65)), pick((1, 31, 32, 70, 256, 264, 1056))
        blocks, rows = ceil_div(k, block), pick(((), (1,), (1,), (3,), (2, 5), (33,), (2, 1, 40)))
        zero_points = TensorSpec((n, ceil_div(blocks * bits, 8)), U8), TensorSpec((n, blocks), dtype)
        return {
            "a": TensorSpec((*rows, k), dtype),
            "weights": TensorSpec((n, blocks, block * bits // 8), U8),
            "scales": TensorSpec((n, blocks), pick((dtype, F32))),
            "zero_points": pick((None, zero_points[0], *zero_points)),
            "bias": pick((None, TensorSpec(n, dtype))),
            "bits": bits,
            "block": block,
            "activation": pick(activations.EXAMPLES),
        }


def checked_packing(bits: Any, block: Any) -> tuple[int, int]:
    if integer("bits", bits) not in (4, 8):
        raise invalid("bits", bits, "4 or 8")
    if (block := integer("block", block)) < 16 or block & (block - 1):
        raise invalid("block", block, "a power of two, 16 or more")
    return integer("bits", bits), block


def _decoded(problem: Problem, inputs: Mapping[str, HostArray], columns: slice) -> HostArray:
    """Some columns, each as a row that is filled up to whole blocks."""
    bits, scales = problem.params["bits"], inputs["scales"][columns].astype(np.float64)
    zeros = inputs["zero_points"][columns] if "zero_points" in inputs else np.full(scales.shape, 2.0 ** (bits - 1))
    zeros = unpacked(zeros, bits)[:, : scales.shape[1]] if zeros.dtype == U8 else zeros
    weights = (unpacked(inputs["weights"][columns], bits) - zeros[..., None].astype(np.float64)) * scales[..., None]
    return np.asarray(weights).reshape(len(scales), scales.shape[1] * problem.params["block"])


def _packed(problem: Problem, device: DeviceInfo) -> PackedWeights:
    """A GPU takes weights out of words. A CPU widens a vector of bytes as it loads them."""
    units = View.of("weights", problem.inputs["weights"], ("n", "block", "unit"))
    if knobs.lockstep(device) and knobs.aligned_width(units, "unit") >= WORD:
        units = units.in_words("unit")
    names = (name for name in ("scales", "zero_points") if name in problem.inputs)
    views = {name: View.of(name, problem.inputs[name], ("n", "block")) for name in names}
    return PackedWeights(
        units, views["scales"], views.get("zero_points"), problem.params["bits"], problem.params["block"]
    )


def _product(problem: Problem, weights: PackedWeights) -> Product:
    """The rows are one axis if memory allows it."""
    leading, (n, k) = [*batch_axes(problem.output.ndim), "m"], (problem.output.shape[-1], problem.first_input.shape[-1])
    views = {"a": View.of("a", problem.first_input, [*leading, "k"]), **output_views(problem, [*leading, "n"])}
    outputs = dict(merge_where_possible(views, leading, "m") or views)
    left = Operand(outputs.pop("a"))
    right = Operand(View.of("decoded", TensorSpec((n, k), F32), "nk"), decoder=weights.at)
    batches = {name: extent for name, extent in left.view.extents.items() if name not in ("m", "k")}
    return Product(batches, {"m": left.view.extents["m"]}, {"n": n}, {"k": k}, left, right, outputs, problem.epilogue)
