"""A user's own kernel as an operator: custom_op, and finding one in a Python file."""

import contextlib
import keyword
import math
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from kernwright.algorithms.variants import ALGORITHM
from kernwright.api.calling import call
from kernwright.api.custom_geometry import LOCAL_KNOBS, extents
from kernwright.api.custom_operator import MOST_CONFIGS, Callback, CustomOp, Definition
from kernwright.api.custom_template import templates_of
from kernwright.core.digest import digest
from kernwright.core.errors import InvalidArgumentError, invalid
from kernwright.core.problem import Op
from kernwright.operators.common.arguments import plain, real

_RESERVED = ("out", "device", "rng", ALGORITHM)


class CustomOperator:
    """What custom_op returns. Call it with the tensors, any scalars by name, and `out` or `device` if wanted."""

    def __init__(self, op: CustomOp) -> None:
        self._op = op
        self.__name__ = op.name
        self._defaults = {name: own.default for name, own in op.signature.parameters.items() if name not in op.tensors}

    def __call__(self, /, *tensors: Any, out: Any = None, device: Any = None, **named: Any) -> Any:
        op = self._op
        if len(tensors) != len(op.tensors) or not named.keys() <= self._defaults.keys():
            try:
                named = op.signature.bind(*tensors, **named).arguments
            except TypeError as error:
                names = ", ".join(op.signature.parameters)
                raise InvalidArgumentError(f"{op.name}: {error}; its arguments are {names}") from None
            tensors = tuple(map(named.pop, op.tensors))
        return call(op, tensors, {**self._defaults, **named}, out, device)

    def __repr__(self) -> str:
        return f"<custom operator {self._op.name}{self._op.signature}>"


def custom_op(
    name: str,
    template: str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]],
    knobs: Mapping[str, Iterable[Any]] | None = None,
    *,
    grid: Callable[..., Any],
    reference: Callable[..., Any],
    local: Callable[..., Any] | Sequence[int] | int | None = None,
    constraint: Callable[..., Any] | None = None,
    scalars: Mapping[str, Any] | None = None,
    output: Callable[..., Any] | None = None,
    tuning_inputs: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    timeout: float | None = None,
) -> CustomOperator:
    """Makes an operator of a Jinja template of one kernel, whose arguments are the inputs and then the output.

    The template and the functions see, by name, the inputs' specs, the output's as `out`, the scalars and the knobs.

    template: OpenCL C, or GLSL for Vulkan and OpenGL ES, or a dict with both under "opencl" and "glsl".
    knobs: the values to try, by name. The first of each is the default. The local size is added as a knob.
    grid: gives the number of work-items along one to three axes.
    reference: takes NumPy arrays, and gives the right answer. Its arguments name the inputs.
    local: fixes the local size, or gives it as `grid` gives the grid.
    constraint: says whether a combination of knobs is legal.
    scalars: the defaults of parameters that a call may set. Their values are written into the source.
    output: gives the output's TensorSpec, which is otherwise learnt by running the reference once for each shape.
    tuning_inputs: takes `rng` too, and gives a dict of arrays for the inputs that random values do not suit.
    tolerance: the t in `|got - exact| <= t * (|exact| + max|exact| / 2)`. 0 means bit for bit.
    timeout: the seconds after which one run counts as hanging.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}", name):
        raise invalid("name", name, "a letter, then up to 63 letters, digits, underscores, dots or hyphens")
    own_knobs = {knob: _knob_values(knob, values) for knob, values in _named("knobs", knobs).items()}
    own_scalars = {key: _simple(f"the scalar {key}", value) for key, value in _named("scalars", scalars).items()}
    if (count := math.prod(map(len, own_knobs.values()))) > MOST_CONFIGS:
        raise invalid("the number of combinations of knobs", count, f"at most {MOST_CONFIGS:,}")
    answer = Callback("reference", reference)
    tensors = [tensor for tensor in answer.required if tensor not in own_scalars]
    if not tensors:
        raise InvalidArgumentError("reference takes no tensor; expected it to name the inputs, as in lambda x: 2 * x")
    _check_names([*tensors, *own_scalars], list(own_knobs), local is not None)

    def checked(role: str, function: Any, *also: str) -> Callback:
        callback = Callback(role, function)
        callback.check_names([*tensors, *own_scalars, *also])
        return callback

    if local is not None and not callable(local):
        fixed = extents("local", local)
        local = lambda: fixed  # noqa: E731
    definition = Definition(
        *(templates_of(name, template), own_knobs, own_scalars, answer),
        grid=checked("grid", grid, "out", *own_knobs),
        local=None if local is None else checked("local", local, "out", *own_knobs),
        constraint=None if constraint is None else checked("constraint", constraint, "out", *own_knobs),
        output=None if output is None else checked("output", output),
        tuning_inputs=None if tuning_inputs is None else checked("tuning_inputs", tuning_inputs, "rng"),
        tolerance=_within("tolerance", tolerance, 0, 1),
    )
    return CustomOperator(CustomOp(name, tensors, definition, _within("timeout", timeout, 0.01, 86_400)))


def _named(argument: str, given: Any) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise invalid(argument, given, "a dict by name")
    for name in given or ():
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise invalid(f"a name in {argument}", name, "one that a Python variable could have")
    return given or {}


def _knob_values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise invalid(f"the knob {name}", values, "a list of values, the default first")
    listed = [
        value if value is None else _simple(f"a value of the knob {name}", value)
        for value in islice(values, MOST_CONFIGS + 1)
    ]
    if not listed:
        raise invalid(f"the knob {name}", values, "at least one value")
    return list(dict.fromkeys(listed))


def _simple(argument: str, value: Any) -> Any:
    value = plain(value)
    if type(value) not in (int, float, bool, str) or (isinstance(value, float) and not math.isfinite(value)):
        raise invalid(argument, value, "a finite number, a bool or text")
    return value


def _check_names(arguments: list[str], knobs: list[str], local_is_given: bool) -> None:
    names = [*arguments, *knobs]
    for name in names:
        if name in _RESERVED or (name in LOCAL_KNOBS and name in arguments):
            raise InvalidArgumentError(f"the name {name} is reserved; give the input, scalar or knob another")
        if names.count(name) > 1:
            raise InvalidArgumentError(f"{name} is both a knob and an argument of reference or a scalar; expected one")
        if name in LOCAL_KNOBS[1:] and LOCAL_KNOBS[0] not in knobs and not local_is_given:
            raise InvalidArgumentError(f"the knob {name} is given without {LOCAL_KNOBS[0]}; expected both or neither")


def _within(argument: str, value: Any, lowest: float, highest: float) -> float | None:
    if value is not None and not lowest <= real(argument, value) < highest:
        raise invalid(argument, value, f"at least {lowest} and below {highest}, or None")
    return None if value is None else float(value)


def load_custom_op(spelled: str) -> Op:
    """Runs the file of "my_ops.py:double", and finds the operator by its variable's name or its own."""
    file, _, name = spelled.rpartition(":")
    if not file or not name:
        raise invalid("the operator", spelled, "a Python file and a name in it, as in my_ops.py:double")
    variables = _run(Path(file).expanduser())
    found = {key: value._op for key, value in variables.items() if isinstance(value, CustomOperator)}
    if op := found.get(name) or next((op for op in found.values() if op.name == name), None):
        return op
    wanted = f"one of {', '.join(found)}" if found else "what kernwright.custom_op returned, but the file makes none"
    raise invalid(f"the operator's name in {file}", name, wanted)


def _run(path: Path) -> dict[str, Any]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    module = types.ModuleType(f"kernwright_custom_{digest(str(path.absolute()))}")
    module.__file__ = filename = str(path.absolute())
    sys.modules[module.__name__] = module
    # It may import its neighbours as a script can, but they must not hide a module that Kernwright loads later.
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        # What it prints must not get into a command's results.
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, filename, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        raise InvalidArgumentError(f"{where}: {type(error).__name__}: {error}") from None
    return vars(module)
