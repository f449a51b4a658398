"""8-bit depthwise convolution by a device's dot product, which takes four taps of one channel at a time.

In NCHW those are neighbours in a row. In NHWC they are neighbours in a column, which a small transposition brings into
one word. Windows that fit in the same words share them, each with the weights shifted to its own place. The bytes are
multiplied as they are stored, and the zero points come after, as in `matmul.integers`.
"""

import math
from dataclasses import dataclass, replace

from kernwright.algorithms import knobs
from kernwright.algorithms.buffers import output_views
from kernwright.algorithms.matmul.dot import Dot, dot_instruction
from kernwright.algorithms.matmul.steps import Steps
from kernwright.algorithms.tiling import Tiling
from kernwright.codegen.dialect import WORD, ceil_div
from kernwright.codegen.grid import Grid
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import S32, U32
from kernwright.core.epilogue import INPUT_ZERO, RESULT, WEIGHT_ZERO, Epilogue
from kernwright.core.expression import load, rewritten
from kernwright.core.plan import Plan
from kernwright.core.problem import OUTPUT, Algorithm, Problem
from kernwright.core.space import Config, Space
from kernwright.operators.common.images import Image, axes_of
from kernwright.operators.common.quantization import LIFT, can_be_lifted, spelled_out
from kernwright.operators.common.windows import Window

#: Tiles are limited by the code that they unroll to, and by the registers that their weights take.
_MOST_DOTS, _MOST_WEIGHTS = 1400, 100


@dataclass(frozen=True)
class _Words:
    """How a window's taps lie in words."""

    window: Window
    planar: bool

    @property
    def axis(self) -> int:
        """The window's axis that a word lies along."""
        return int(self.planar)

    @property
    def step(self) -> int:
        """From the pixel of one byte to that of the next."""
        return 1 if self.planar else self.window.dilation[0]

    @property
    def places(self) -> range:
        """The pixels of the first window's taps."""
        return range(0, self.window.span(self.axis), self.window.dilation[self.axis])

    @property
    def count(self) -> int:
        return ceil_div(self.places[-1] // self.step + 1, WORD)

    @property
    def sharers(self) -> int:
        """The windows that fit in the same words."""
        spare = WORD * self.count - self.window.span(self.axis)
        return min(spare // self.window.stride[self.axis] + 1, 2) if self.step == 1 else 1

    def taps(self, sharer: int, word: int) -> dict[int, int]:
        """By the byte that each meets."""
        first = sharer * self.window.stride[self.axis] - WORD * word
        places = (first + place // self.step for place in self.places)
        return {byte: tap for tap, byte in enumerate(places) if 0 <= byte < WORD}

    @property
    def table(self) -> dict[str, int]:
        return {"sharer": self.sharers, "word": self.count, "across": self.window.kernel[1 - self.axis]}


class DepthwiseDots(Algorithm):
    """A tile has `rows` by `columns` words of the output."""

    name = "dots"

    def __init__(self, weight_axes: str) -> None:
        self._weight_axes = weight_axes

    def space(self, problem: Problem, device: DeviceInfo) -> Space | None:
        words, output = _words_of(problem), Image.of(problem.output, problem.params["layout"])
        x, inner = View.of("x", problem.first_input, axes_of(problem)), axes_of(problem)[-1]
        in_words = math.gcd(knobs.aligned_width(x, inner), x.extents[inner]) % WORD == 0 < problem.first_input.size
        weights = math.prod(words.table.values()) * (1 if words.planar else WORD)
        has_dot = dot_instruction(device) in (Feature.INTEGER_DOT_PRODUCT, Feature.PTX_MMA)
        if not (has_dot and in_words and x.extents["c"] == output.c and weights <= _MOST_WEIGHTS):
            return None
        across = ceil_div(output.w, WORD) if words.planar else output.w
        space = {
            "rows": knobs.tile_sizes(output.h, 14 if words.planar else 8),
            "columns": knobs.tile_sizes(across, 4 if words.planar else 14),
            "local_size": knobs.local_sizes(device),
        }

        def allows(config: Config) -> bool:
            return bool(config["rows"] * config["columns"] * WORD * words.count * words.table["across"] <= _MOST_DOTS)

        return Space(space, {**_guess(problem, device, words), "local_size": 128}, allows)

    def plan(self, problem: Problem, device: DeviceInfo, config: Config) -> Plan:
        steps, words, axes = Steps(problem, device), _words_of(problem), axes_of(problem)
        views, (x_zero, weight_zero) = output_views(problem, axes), problem.params.get("zero_points", (0, 0))
        x = View.of("x", problem.first_input, axes).in_words(axes[-1])
        views["x"] = replace(x, zero=views.get(INPUT_ZERO), fill=x_zero % 256 * 0x01010101)
        weights = View.of("weights", problem.inputs["weights"], self._weight_axes)
        context = {"words": words, "zeros": {INPUT_ZERO: x_zero, WEIGHT_ZERO: weight_zero}}
        zeros = {name: views[name] for name in (INPUT_ZERO, WEIGHT_ZERO) if name in views}
        views["weights"] = _table(steps, words, {"x": weights, **zeros}, context)

        # The sums start from the bias, which spares each of them an addition.
        biased = load(RESULT, S32) + load("bias", S32)
        [expression] = rewritten([problem.epilogue.expression], {biased: load(RESULT, S32)}.get)
        dot = Dot(problem.first_input.dtype.kind == "i", weights.dtype.kind == "i", dot_instruction(device))
        context = {**context, "dot": dot, "from_bias": expression != problem.epilogue.expression, "lift": 0}
        if requantization := problem.epilogue.requantization:
            is_lifted = device.has(Feature.PTX_MMA) and can_be_lifted(requantization)
            context["lift"] = LIFT * is_lifted
            expression = spelled_out(expression, requantization, problem.output.dtype, is_lifted)
        tile = {
            "h": config["rows"],
            "w": config["columns"],
            axes[-1]: WORD * (config["columns"] if words.planar else 1),
        }
        tiling = Tiling("ops/depthwise_dots.jinja", views, Grid(views[OUTPUT].extents, tile), WORD, context)
        steps.run("", tiling, config["local_size"], Epilogue(expression, problem.epilogue.axes))
        return steps.plan()


def _guess(problem: Problem, device: DeviceInfo, words: _Words) -> Config:
    """TensorFlow Lite's rounding has more to work out for each channel, and so takes taller tiles."""
    output = Image.of(problem.output, problem.params["layout"])
    size = knobs.affordable(device, 8 * 14, problem.output.size // WORD)
    if words.planar:
        return {"rows": 7 if size >= 7 and output.h % 7 == 0 else min(size, 8), "columns": 1}
    if words.window.stride != (1, 1):
        return {"rows": 2, "columns": 4 if size >= 32 else 2}
    if output.w == 14 and size == 8 * 14:
        return {"rows": 8, "columns": 14}
    return {
        "rows": min(max(size // 4, 2), 8 if problem.epilogue.requantization else 4),
        "columns": 4 if size >= 8 else 2,
    }


def _words_of(problem: Problem) -> _Words:
    return _Words(Window.of(problem), problem.params["layout"] == "NCHW")


def _table(steps: Steps, words: _Words, sources: dict[str, View], context: dict[str, object]) -> View:
    """Each channel's words of weights, and after them what the input's zero point takes off its sums."""
    channels, is_constant = sources["x"].extents["c"], all(map(steps.is_constant, sources.values()))
    axes = {"row": math.prod(words.table.values()) + 1, "c": channels}
    table = steps.temporary("weight_words", axes, U32, sources["x"] if is_constant else None)
    steps.run(
        "pack", Tiling("ops/depthwise_words.jinja", {**sources, OUTPUT: table}, Grid({"c": channels}), 1, context)
    )
    return table
