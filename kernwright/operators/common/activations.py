"""The `activation` argument."""

import math
from typing import Any

from kernwright.core.epilogue import PLAIN_ACTIVATIONS, Activation
from kernwright.core.errors import invalid
from kernwright.operators.common.arguments import plain, real

_NAMED = {
    "relu": Activation("clamp", 0.0),
    "relu6": Activation("clamp", 0.0, 6.0),
    **{name: Activation(name) for name in PLAIN_ACTIVATIONS},
}
EXAMPLES = (None, *_NAMED, ("clamp", -0.5, 0.25), ("leaky_relu", 0.1))


def parse_activation(value: Any) -> Activation | None:
    value = plain(value)
    if value is None:
        return None
    name, *numbers = value if isinstance(value, tuple) and value else (value,)
    match name.lower() if isinstance(name, str) else None, numbers:
        case str(known), [] if known in _NAMED:
            return _NAMED[known]
        case "leaky_relu", [slope]:
            return Activation("leaky_relu", slope=real("the slope of activation", slope))
        case "clamp", [low, high]:
            return _clamp(value, low, high)
    forms = ", ".join(map(repr, _NAMED))
    raise invalid("activation", value, f"None, {forms}, ('clamp', low, high) or ('leaky_relu', slope)")


def _clamp(value: Any, low: Any, high: Any) -> Activation:
    low = None if low in (None, -math.inf) else real("the low bound of activation", low)
    high = None if high in (None, math.inf) else real("the high bound of activation", high)
    if low is not None and high is not None and low > high:
        raise invalid("activation", value, "a clamp whose low bound is not above its high bound")
    return Activation("clamp", low, high)


def activation_tag(activation: Activation | None) -> str:
    return next((name for name, known in _NAMED.items() if known == activation), activation.kind if activation else "")


def as_argument(activation: Activation | None) -> Any:
    """The value of the argument that asks for an activation."""
    if activation is None or activation.kind in PLAIN_ACTIVATIONS:
        return activation and activation.kind
    return (activation.kind, *([activation.low, activation.high] if activation.slope is None else [activation.slope]))
