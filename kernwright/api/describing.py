"""From a call to its Problem."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any

from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.problem import Op, Problem
from kernwright.operators import find_op
from kernwright.runtime.constant import Constant, spec_for
from kernwright.runtime.devices import is_device_array


def op_of(operator: Any) -> Op:
    """The definition behind a function of `kernwright.ops`, a custom operator, or a name."""
    op = find_op(operator) if isinstance(operator, str) else getattr(operator, "_op", operator)
    if not isinstance(op, Op):
        raise invalid("the operator", operator, "a function of kernwright.ops, or what custom_op returned")
    return op


def describe(operator: Any, /, *arguments: Any, out: Any = None, device: Any = None, **named: Any) -> Problem:
    """Validates a call without making it. It needs no device, and a TensorSpec may stand for any tensor."""
    op = op_of(operator)
    try:
        given = signature_of(op).bind(*arguments, **named).arguments
    except TypeError as error:
        raise InvalidArgumentError(
            f"{op.name}: {error}; its arguments are {', '.join(signature_of(op).parameters)}"
        ) from None
    values = {name: _described(op, name, value) for name, value in given.items()}
    problem = op.problem(**values)
    constants = tuple(name for name in op.packable if name in problem.inputs and isinstance(given[name], Constant))
    return replace(problem, output=_output(problem, out), constants=constants)


@cache
def signature_of(op: Op) -> inspect.Signature:
    return inspect.signature(op.problem)


def _described(op: Op, name: str, value: Any) -> Any:
    if name in op.tensors:
        return None if value is None else spec_for(name, value)
    return parameter_value(value)


def parameter_value(value: Any) -> Any:
    """Reads a parameter that was given as a tensor, such as a block size on the device."""
    if is_device_array(value):
        if len(value.shape) > 2 or max(value.shape, default=1) > 1 << 16:
            raise invalid("the shape of a parameter given as a device array", value.shape, "a few numbers")
        return value.get()
    return value.__array__() if hasattr(value, "__array__") and not hasattr(value, "flags") else value


def _output(problem: Problem, out: Any) -> Any:
    if out is None:
        return problem.output
    spec = spec_for("out", out)
    if spec.shape != problem.output.shape:
        raise invalid("the shape of out", spec.shape, str(problem.output.shape))
    if spec.dtype != problem.output.dtype:
        raise invalid("the dtype of out", spec.dtype.name, problem.output.dtype.name)
    return spec if problem.op.takes_views else problem.output
