"""Dicts and lists that refuse to change, so that many readers can share one large value instead of copying it."""

from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, NoReturn
from uuid import UUID

from replaybox._values.forms import ATOMS

_IMMUTABLE = (bytes, Decimal, date, time, timedelta, UUID, PurePath, Enum, frozenset, range)


class ChangeRefused(BaseException):
    """Something tried to change a shared value. It is no `Exception`, so that the reader's handlers let it through."""


class Changeable(Exception):
    """The value holds an object whose changes could not be refused."""


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise ChangeRefused


class ReadOnlyDict(dict[Any, Any]):
    """Any copy of it is a plain dict."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ReadOnlyList(list[Any]):
    """Any copy of it is a plain list."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(value: Any) -> Any:
    """An equal value that cannot be changed. Raises `Changeable`."""
    kind = type(value)
    if kind is dict:
        return ReadOnlyDict({key: item if type(item) in ATOMS else read_only(item) for key, item in value.items()})
    if kind is list or kind is tuple:
        items = [item if type(item) in ATOMS else read_only(item) for item in value]
        return ReadOnlyList(items) if kind is list else tuple(items)
    if kind in ATOMS or isinstance(value, _IMMUTABLE):
        return value
    raise Changeable
