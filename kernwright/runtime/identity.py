"""Remembers things about particular objects, without keeping those objects alive."""

import functools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_MOST_ENTRIES = 4096


class IdentityCache(dict[Hashable, tuple[_Value, list[Any]]]):
    """For keys that hold the `id` of objects. An entry goes when one of them dies, before its id can be used again.

    It is a dict so that `get` costs nothing extra. The value is the first item of what that returns.
    """

    def keep(self, key: Hashable, value: _Value, objects: Iterable[Any]) -> None:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        forget = functools.partial(_forget, weakref.ref(self), key)
        self[key] = value, [weakref.ref(one, forget) for one in objects if one is not None]


def _forget(owner: weakref.ref[IdentityCache[Any]], key: Hashable, _: object) -> None:
    if cache := owner():
        cache.pop(key, None)
