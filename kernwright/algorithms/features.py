"""The knobs that turn a device's optional features on. A config without one of them gets the portable code."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernwright.algorithms import knobs
from kernwright.algorithms.matmul.dot import dot_instruction
from kernwright.codegen.dialect import TEXEL, WORD
from kernwright.codegen.view import View
from kernwright.core.device_info import DeviceInfo, Feature, MatrixShape
from kernwright.core.dtypes import F16, FLOATS, DType
from kernwright.core.epilogue import Epilogue
from kernwright.core.space import Config, Space

_BOTH = "both"
_SUM_TYPES = {"float16": "float32", "int8": "int32", "uint8": "uint32"}


def with_half(
    space: Space, device: DeviceInfo, epilogue: Epilogue, suits: Callable[[Config], bool] = lambda config: True
) -> Space:
    """Adds `half`: products, and short runs of their sums, are computed in half precision.

    It is on by default, unless the results are bounded, since the error grows with the sums.
    """
    if not device.has(Feature.HALF_ARITHMETIC):
        return space
    return _with_knob(space, "half", [1], None if epilogue.saturates else 1, suits)


def with_subgroups(space: Space, device: DeviceInfo, suits: Callable[[Config, int], bool]) -> Space:
    """Adds `subgroups`: the work-items that share a sum combine their parts by shuffles.

    It is on by default, unless the family's compilers are known to fail on it.
    `suits` is also given the size of a sub-group, which must divide the local size.
    """
    if not device.has(Feature.SUBGROUP_ARITHMETIC) or device.subgroup_size < 2:
        return space
    preferred = 1 if device.beliefs.trusts_subgroups else None
    return _with_knob(space, "subgroups", [1], preferred, lambda config: suits(config, device.subgroup_size))


def with_dot(space: Space, device: DeviceInfo) -> Space:
    """Adds `dot`: 8-bit products use the device's instruction."""
    if not dot_instruction(device):
        return space
    return _with_knob(space, "dot", [1], 1, lambda config: True)


def with_texture(space: Space, device: DeviceInfo, operands: Sequence[View]) -> Space:
    """Adds `texture`, which names the operand that is read through the texture cache, or "both"."""
    if not device.has(Feature.TEXEL_BUFFERS) or not knobs.lockstep(device):
        return space
    names = [view.name for view in operands if view.dtype in FLOATS and TEXEL <= view.span <= device.max_texels]
    values = [*names, *[_BOTH] * (len(names) > 1)]
    return _with_knob(space, "texture", values, None, lambda config: config["vector_width"] == TEXEL)


def with_rolling(space: Space, device: DeviceInfo) -> Space:
    """Adds `rolled`: the innermost loop stays a loop. It is the default where unrolled code is believed to spill."""
    rolled = not device.beliefs.unrolls
    either = _with_knob(space, "rolled", [1], 1 if rolled else None, lambda config: True)
    return replace(either, doubt=lambda config: space.doubt(config) + 0.5 * (("rolled" in config) != rolled))


def as_configured(view: View, config: Config, name: str = "") -> View:
    """An operand as the config reads it. `name` is the operand's own, if the view is of a copy."""
    return replace(view, half="half" in config, texture=config.get("texture") in (name or view.name, _BOTH))


def matrix_shape(device: DeviceInfo, kind: str = "float16") -> MatrixShape | None:
    """The largest cooperative product of matrices of this type with 32-bit sums, whose sides are multiples of 8."""
    if not device.has(Feature.COOPERATIVE_MATRIX) or not device.subgroup_size:
        return None
    shapes = (own for own in map(MatrixShape.parse, device.matrix_shapes) if own[3:] == (kind, kind, _SUM_TYPES[kind]))
    whole = (own for own in shapes if own.m % 8 == own.n % 8 == own.k % 8 == 0)
    return max(whole, key=lambda own: own.m * own.n * own.k, default=None)


def fits_local_memory(device: DeviceInfo, dtype: DType) -> bool:
    """Whether an array in local memory can have elements of this type."""
    has_halves = device.has(Feature.HALF_ARITHMETIC) and device.has(Feature.STORAGE_16BIT)
    return dtype.itemsize >= WORD or device.has(Feature.SIZED_INTEGERS) or (dtype == F16 and has_halves)


def _with_knob(
    space: Space, name: str, values: Sequence[object], preferred: object, suits: Callable[[Config], bool]
) -> Space:
    def allows(config: Config) -> bool:
        others = {knob: value for knob, value in config.items() if knob != name}
        return space.allows(others) and (name not in config or suits(config))

    # The feature must not pull the other knobs away from their guesses.
    guess = space.nearest() if preferred is not None else None
    preferred = preferred if guess and suits(guess) else None
    every = {**space.knobs, name: [None, *values]}
    return replace(space, knobs=every, preferred={**space.preferred, name: preferred}, allows=allows)
