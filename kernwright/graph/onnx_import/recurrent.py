"""LSTM and GRU: one product for the inputs of all time steps, and one operator for the recurrence."""

from collections.abc import Mapping
from typing import Any, Literal

from kernwright.core.errors import invalid
from kernwright.core.expression import Expr
from kernwright.graph.ir import Value
from kernwright.graph.onnx_import.builder import Builder
from kernwright.graph.onnx_import.converters import Quantized, converts
from kernwright.graph.onnx_import.products import matmul
from kernwright.graph.onnx_import.quantized import dynamic_quantize_linear
from kernwright.graph.onnx_import.scaling import checked_scale, dequantize

_Direction = Literal["forward", "reverse", "bidirectional"]


@converts("LSTM")
def _lstm(
    build: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Any = None,
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> list[Value]:
    both = bias and build.map(Expr.__add__, *_halves(build, bias))
    inputs = {"x": _projected(build, x, weights, both, layout), "lengths": sequence_lens, "peepholes": peepholes}
    params = {"direction": direction, "activations": activations, "clip": clip, "input_forget": bool(input_forget)}
    return _recurrence(build, inputs, recurrence, {"hidden": initial_h, "cell": initial_c}, layout, params)


@converts("com.microsoft.DynamicQuantizeLSTM")
def _dynamic_quantize_lstm(
    build: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *scales_and_zeros: Value,
    activations: Any = None,
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> list[Value]:
    """The input is projected in integers. The recurrence is in floats, where onnxruntime rounds each hidden state."""
    if len(scales_and_zeros) != 4:
        raise invalid("the number of its inputs", 8 + len(scales_and_zeros), "12")

    def real(values: Value, scale: Value, zero: Value) -> Value:
        """Its weights come with the gates last, and with a scale for each direction or for each gate."""
        directions, _, gates = values.shape
        parts = (build.reshape(own, (directions, own.map.size // directions, 1)) for own in (scale, zero))
        scale, zero = (build.stored(build.expand(own, (directions, gates, 1))) for own in parts)
        return dequantize(build, Quantized(build.stored(values.permuted((0, 2, 1))), checked_scale(scale), zero))

    x = dequantize(build, Quantized(*dynamic_quantize_linear(build, x)))
    matrices = real(weights, *scales_and_zeros[:2]), real(recurrence, *scales_and_zeros[2:])
    params = {"activations": activations, "clip": clip, "direction": direction, "input_forget": input_forget}
    return _lstm(build, x, *matrices, bias, sequence_lens, initial_h, initial_c, peepholes, **params)


@converts("GRU")
def _gru(
    build: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activations: Any = None,
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    early = late = None
    if bias:
        # The hidden gate's recurrent bias may be scaled by the reset gate, so it cannot join the others.
        own, recurrent = _halves(build, bias)
        size = own.shape[1] // 3
        gates, hidden = {1: range(2 * size)}, {1: range(2 * size, 3 * size)}
        added = build.map(Expr.__add__, build.slice(own, gates), build.slice(recurrent, gates))
        early, late = build.concat([added, build.slice(own, hidden)], 1), build.slice(recurrent, hidden)
    inputs = {"x": _projected(build, x, weights, early, layout), "bias": late, "lengths": sequence_lens}
    params = {"direction": direction, "activations": activations, "clip": clip}
    params["linear_before_reset"] = bool(linear_before_reset)
    return _recurrence(build, inputs, recurrence, {"hidden": initial_h}, layout, params)


def _halves(build: Builder, bias: Value) -> list[Value]:
    _, length = bias.shape
    return [build.slice(bias, {1: part}) for part in (range(length // 2), range(length // 2, length))]


def _projected(build: Builder, x: Value, weights: Value, bias: Value | None, layout: int) -> Value:
    """As (time, batch, directions, gates)."""
    if len(x.shape) != 3 or len(weights.shape) != 3:
        raise invalid("the shapes of the input and the weights", (x.shape, weights.shape), "three axes each")
    directions, gates, size = weights.shape
    y = matmul(build, x, build.reshape(weights, (directions * gates, size)).permuted((1, 0)))
    y = build.reshape(y, (*x.shape[:2], directions, gates))
    y = build.map(Expr.__add__, y, bias) if bias else y
    return y.permuted((1, 0, 2, 3)) if layout else y


def _recurrence(
    build: Builder,
    inputs: Mapping[str, Value | None],
    recurrence: Value,
    states: Mapping[str, Value | None],
    layout: int,
    params: dict[str, Any],
) -> list[Value]:
    """With layout 1 the batch is the first axis of the states and the results."""
    swap = (1, 0, 2) if layout else (0, 1, 2)
    given = {name: state and build.transpose(state, swap) for name, state in states.items()}
    if params["activations"]:
        params["activations"] = tuple(name.lower().replace("hards", "hard_s") for name in params["activations"])
    weights = build.transpose(recurrence, (0, 2, 1))
    y, *last = build.calls("lstm" if "cell" in states else "gru", {**inputs, **given, "weights": weights}, **params)
    return [y.permuted((2, 0, 1, 3)) if layout else y, *(state.permuted(swap) for state in last)]
