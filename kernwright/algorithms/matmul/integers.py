"""8-bit products, as products of words that each hold four steps of the depth.

The inner loop multiplies the bytes as they are stored. With x the input and w the weights, the zero points come after:

    sum((x - x0) * (w - w0)) = sum(x * w) - x0 * sum(w) - w0 * (sum(x) - depth * x0)

A convolution's padding reads as x0, so this holds at the border too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kernwright.algorithms import features, knobs
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.chunks import CHUNK_BYTES
from kernwright.algorithms.matmul.dot import Dot, dot_instruction
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.matmul.units import matrix_units
from kernwright.algorithms.movement import panel_movement, same_point
from kernwright.codegen.access import Point
from kernwright.codegen.dialect import WORD, ceil_div, round_up
from kernwright.codegen.view import View, Views
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import S32, U32
from kernwright.core.epilogue import INPUT_ZERO, RESULT, WEIGHT_ZERO, Epilogue
from kernwright.core.expression import Expr, constant, load, substituted
from kernwright.core.plan import Buffer, Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.core.tensor import TensorSpec

_SUM = load(RESULT, S32)


def integer_algorithms(
    product: Product, device: DeviceInfo, bias: str, planar: bool = False, paired: Mapping[str, Method] | None = None
) -> list[Algorithm]:
    """The left operand is the input. `planar` says that the output is contiguous along its rows.

    `paired` has further methods for matrix units, which make their own chunks of the operands' words.
    """
    turned = planar and knobs.lockstep(device) and not device.has(Feature.X86_VNNI)
    is_image = len(product.depth) > 1
    blocks = _InWords("blocks", LocalBlocks(("left" if turned else "right",) * is_image), product, bias, turned)
    packed = _InWords("packed", RegisterTiles(("right",), pad=is_image), product, bias)
    direct = _InWords("direct", RegisterTiles(), product, bias, turned)
    units = [
        *(_OnUnits(name, method, product, bias) for name, method in (paired or {}).items()),
        *(_OnUnits(name, method, product, bias, run=CHUNK_BYTES) for name, method in matrix_units().items()),
    ]
    return [packed, direct, blocks, *units] if product.sizes[1] <= 8 else [*units, blocks, packed, direct]


@dataclass(frozen=True)
class _InWords(Algorithm):
    name: str
    method: Method
    product: Product
    bias: str
    turned: bool = False
    #: The method reads aligned runs of this many bytes along the depth.
    run: int = WORD

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        space = self._method_space(device)
        return space and features.with_dot(space, device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, given = Steps(problem, device), self.product
        for view in (given.left.view, given.right.view):
            if copy := self._copy_of(view):
                steps.temporary(copy.name, copy.extents, copy.dtype, view)
                steps.move(panel_movement(view, given.depth_axis, copy))
        product = _with_zero_points(steps, self._in_words(self._instruction(device, config)), given, self.bias)
        self.method.add(steps, product.transposed() if self.turned else product, config)
        return steps.plan()

    def _method_space(self, device: DeviceInfo) -> Space | None:
        product = self._in_words(None)
        return self.method.space(product.transposed() if self.turned else product, device)

    def _instruction(self, device: DeviceInfo, config: Config) -> Feature | None:
        return dot_instruction(device) if "dot" in config else None

    def _in_words(self, instruction: Feature | None) -> Product:
        given, axis = self.product, self.product.depth_axis
        left, right = (self._words_of(operand.view) for operand in (given.left, given.right))
        if given.left.at is not same_point:
            left = replace(left, zero=given.outputs.get(INPUT_ZERO))
        depth = {**given.depth, axis: round_up(given.depth[axis], self.run) // WORD}
        dot = Dot(given.left.view.dtype.kind == "i", given.right.view.dtype.kind == "i", instruction)
        return replace(given.with_views(left, right), depth=depth, dot=dot)

    def _copy_of(self, view: View) -> View | None:
        """None if an operand's own runs are whole and aligned. In a copy, zeros fill the last."""
        axis, extents = self.product.depth_axis, view.extents
        if not self.product.sizes[3] or math.gcd(extents[axis], knobs.aligned_width(view, axis)) >= self.run:
            return None
        order = sorted(extents, key=lambda name: (extents[name] > 1, -abs(view.axes[name].stride)))
        if self.run > WORD:
            order.sort(key=lambda name: name == axis)
        axes = {"panel" if name == axis else name: extents[name] for name in order}
        axes.update(panel=ceil_div(extents[axis], self.run), lane=self.run)
        return View.of(f"{view.name}_words", TensorSpec(axes.values(), view.dtype), list(axes))

    def _words_of(self, view: View) -> View:
        axis = self.product.depth_axis
        if (copy := self._copy_of(view)) is None:
            return view.in_words(axis)
        words = copy.in_words("lane").merged(("panel", "lane"), axis)
        assert words is not None
        return words


class _OnUnits(_InWords):
    """Matrix units are their own dot product, so there is no knob for one."""

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        return self._method_space(device)

    def _instruction(self, device: DeviceInfo, config: Config) -> Feature | None:
        return Feature.PTX_MMA if device.has(Feature.PTX_MMA) else Feature.COOPERATIVE_MATRIX


def _with_zero_points(steps: Steps, product: Product, given: Product, bias: str) -> Product:
    """The product with an epilogue that first takes the zero points' share off its sums."""
    assert product.dot is not None
    views, total, loads, depth = dict(product.outputs), _SUM, dict[str, Expr](), given.sizes[3]
    zero = load(INPUT_ZERO, S32) if INPUT_ZERO in views else constant(0, S32)
    if depth and WEIGHT_ZERO in views:
        views["input_sums"] = _line_sums(steps, "input_sums", product.transposed(), given, given.left.view, _SUM, {})
        total -= load(WEIGHT_ZERO, S32) * (load("input_sums", S32) - zero * depth)
    if depth and (INPUT_ZERO in views or product.dot.left_shift):
        zero = zero + product.dot.left_shift if product.dot.left_shift else zero
        known = {name: views[name] for name in (INPUT_ZERO, bias) if name in views and steps.is_constant(views[name])}
        if INPUT_ZERO in views and INPUT_ZERO not in known:
            share, total = _SUM, total - zero * load("offsets", S32)
        elif bias in known and known[bias].axes.keys() <= product.right.view.axes.keys() - product.depth.keys():
            share, loads[bias] = load(bias, S32) - zero * _SUM, load("offsets", S32)
        else:
            share, total = zero * _SUM, total - load("offsets", S32)
        views["offsets"] = _line_sums(steps, "offsets", product, given, given.right.view, share, known)
    [expression] = substituted([product.epilogue.expression], {**loads, RESULT: total})
    return replace(product, outputs=views, epilogue=Epilogue(expression))


def _line_sums(
    steps: Steps, name: str, product: Product, given: Product, source: View, ending: Expr, operands: Views
) -> View:
    """Sums the right operand over the depth, as its product with a row of ones. For constants, that runs once."""
    batches = {axis: extent for axis, extent in product.batches.items() if axis in source.axes}
    target = steps.temporary(name, {**batches, **product.columns}, S32, source)
    right, others = product.right, dict.fromkeys([*product.batches, *product.rows], 0)

    def in_right(at: Point) -> Point:
        return right.at({**others, **at})

    ones = _ones(steps, f"{name}_ones", given.depth_axis, given.depth[given.depth_axis])
    instruction = dot_instruction(steps.device) if product.dot and product.dot.instruction else None
    dot = Dot(source.dtype.kind != "i", source.dtype.kind == "i", instruction)
    sides = Operand(ones), Operand(right.view, in_right)
    outputs = {**operands, OUTPUT: target}
    line = Product(batches, {"line": 1}, product.columns, product.depth, *sides, outputs, Epilogue(ending), dot=dot)
    space = RegisterTiles().space(line, steps.device)
    config = space.nearest(None, {"splits": 1} if steps.is_constant(target) else {}) if space else None
    assert config is not None
    with steps.stage(name):
        RegisterTiles().add(steps, line, config)
    return target


def _ones(steps: Steps, name: str, axis: str, count: int) -> View:
    """As words. They end where the real depth does, since padding fills all of a word with the zero point."""
    words = (np.arange(round_up(count, WORD)) < count).astype(np.uint8).view("<u4")
    steps.buffers.append(Buffer(name, "table", TensorSpec(words.shape, U32), tuple(words.tolist())))
    return View.of(name, steps.buffers[-1].spec, [axis])
