"""Tensors of any rank: arguments that name their axes."""

from typing import Any

from kernwright.core.errors import invalid
from kernwright.core.problem import Pick
from kernwright.operators.common.arguments import plain
from kernwright.operators.common.images import EDGES


def checked_axis(argument: str, value: Any, rank: int) -> int:
    value = plain(value)
    if type(value) is not int or not -rank <= value < rank:
        raise invalid(argument, value, f"a whole number from {-rank} to {rank - 1}" if rank else "x to have an axis")
    return value % rank


def checked_axes(argument: str, value: Any, rank: int) -> tuple[int, ...]:
    value = plain(value)
    given = value if isinstance(value, tuple) else (value,)
    axes = tuple(axis % rank for axis in given if type(axis) is int and -rank <= axis < rank)
    if len(set(axes)) < len(given):
        raise invalid(argument, value, f"distinct axes of x, which has {rank}")
    return axes


def per_axis(argument: str, value: Any, rank: int) -> tuple[Any, ...]:
    value = plain(value)
    given = value if isinstance(value, tuple) else (value,)
    if len(given) != rank:
        raise invalid(argument, value, f"one value for each of the {rank} axes of x")
    return given


def example_shape(pick: Pick, lowest_rank: int = 1) -> tuple[int, ...]:
    rank = pick([rank for rank in (0, 1, 2, 2, 3, 3, 4, 4, 5) if rank >= lowest_rank])
    return tuple(pick(EDGES if axis >= rank - 2 else EDGES[:5]) for axis in range(rank))
