"""8-bit products, as products of words that each hold four steps of the depth.

The inner loop multiplies the bytes as they are stored. With x the input and w the weights, the zero points come after:

    sum((x - x0) * (w - w0)) = sum(x * w) - x0 * sum(w) - w0 * (sum(x) - depth * x0)

A convolution's padding reads as x0, so this holds at the border too.
"""

from dataclasses import replace

import numpy as np

from kernwright.algorithms import features, knobs
from kernwright.algorithms.matmul.blocks import LocalBlocks
from kernwright.algorithms.matmul.dot import Dot
from kernwright.algorithms.matmul.form import Operand, Product
from kernwright.algorithms.matmul.method import Method
from kernwright.algorithms.matmul.registers import RegisterTiles
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.movement import panel_movement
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


def integer_algorithms(product: Product, device: DeviceInfo, bias: str, planar: bool = False) -> list[Algorithm]:
    """The left operand is the input. `planar` says that the output is contiguous along its rows."""
    turned = planar and knobs.lockstep(device) and not device.has(Feature.X86_VNNI)
    is_image = len(product.depth) > 1
    blocks = _InWords("blocks", LocalBlocks(("left" if turned else "right",) * is_image), product, bias, turned)
    packed = _InWords("packed", RegisterTiles(("right",), pad=is_image), product, bias, False)
    direct = _InWords("direct", RegisterTiles(), product, bias, turned)
    return [blocks, packed, direct] if product.sizes[1] > 8 else [packed, direct, blocks]


class _InWords(Algorithm):
    def __init__(self, name: str, method: Method, product: Product, bias: str, turned: bool) -> None:
        self.name, self._method, self._product, self._bias, self._turned = name, method, product, bias, turned

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        product = _counted_in_words(self._product, device, False)
        space = self._method.space(product.transposed() if self._turned else product, device)
        return space and features.with_dot(space, device)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, given = Steps(problem, device), self._product
        product = _counted_in_words(given, device, "dot" in config)
        left, right = (_in_words(steps, given, operand) for operand in (given.left, given.right))
        left = replace(left, view=replace(left.view, zero=given.outputs.get(INPUT_ZERO)))
        product = _with_zero_points(steps, replace(product, left=left, right=right), given, self._bias)
        self._method.add(steps, product.transposed() if self._turned else product, config)
        return steps.plan()


def _counted_in_words(product: Product, device: DeviceInfo, native: bool) -> Product:
    depth = {**product.depth, product.depth_axis: ceil_div(product.depth[product.depth_axis], WORD)}
    return replace(product, depth=depth, dot=Dot.of(product.left.view.dtype, product.right.view.dtype, device, native))


def _in_words(steps: Steps, product: Product, operand: Operand) -> Operand:
    """The operand's own memory if its words are whole and aligned, or else a copy, with zeros to fill the last."""
    view, axis = operand.view, product.depth_axis
    if not product.sizes[3] or (view.axes[axis].extent % WORD == 0 and knobs.aligned_width(view, axis) >= WORD):
        return replace(operand, view=view.in_words(axis))
    extents = {**view.extents, axis: ceil_div(view.axes[axis].extent, WORD)}
    order = sorted(extents, key=lambda name: (extents[name] > 1, -abs(view.axes[name].stride)))
    axes = {**{"panel" if name == axis else name: extents[name] for name in order}, "lane": WORD}
    copy = steps.temporary(f"{view.name}_words", axes, view.dtype, view)
    steps.move(panel_movement(view, axis, copy))
    words = copy.in_words("lane").renamed(panel=axis)
    return replace(operand, view=replace(words, axes={name: words.axes[name] for name in order}))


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
    dot = Dot(source.dtype.kind != "i", source.dtype.kind == "i", product.dot and product.dot.instruction)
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
