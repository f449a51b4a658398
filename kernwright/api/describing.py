"""From a call to its Problem."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernwright.backends.device import DeviceArray, host_array, is_array, spec_of
from kernwright.backends.discovery import device_of, is_device_array
from kernwright.core.dtypes import HostArray
from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.problem import Op, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators import find_op
from kernwright.runtime.constant import Constant, spec_for
from kernwright.runtime.layouts import check_match

_LARGEST_PARAMETER = 1 << 16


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
    """Reads a parameter that was given as a tensor or holds some, such as a block size on the device."""
    if type(value) in (tuple, list):
        return type(value)(map(parameter_value, value))
    if is_device_array(value):
        return _read_back(value)
    foreign = is_array(value) and not isinstance(value, np.ndarray | np.generic)
    return host_array("a parameter", value) if foreign else value


def _read_back(array: DeviceArray) -> HostArray:
    """Fetches all that the array spans, since `get` takes no stepped views."""
    spec = spec_of("a parameter", array)
    reach = spec.reach
    if spec.ndim > 2 or len(reach) > _LARGEST_PARAMETER:
        raise invalid("the shape of a parameter given as a device array", spec.shape, "a few numbers")
    span = device_of("a parameter", array).view(array, TensorSpec(len(reach), spec.dtype), reach.start * spec.itemsize)
    return as_strided(span.get()[-reach.start :], spec.shape, array.strides)


def _output(problem: Problem, out: Any) -> Any:
    if out is None:
        return problem.output
    if not (isinstance(out, TensorSpec) or is_array(out) or is_device_array(out)):
        raise invalid("out", out, "a writable array")
    spec = spec_for("out", out)
    check_match("out", spec, problem.output)
    return spec if problem.op.takes_views else problem.output
