"""Find where two values differ."""

import pickle
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property
from itertools import zip_longest
from numbers import Number
from types import MethodType, SimpleNamespace
from typing import Any, Final

Path = tuple[Any, ...]


class _Missing:
    """Stands for a field or an item that one side lacks."""

    def __repr__(self) -> str:
        return "(absent)"

    def __bool__(self) -> bool:
        return False


MISSING: Final = _Missing()


class Rows(list[dict[str, Any]]):
    """A table's rows. Paths and comparisons find a row by its primary key, and not by its position."""

    def __init__(self, rows: Iterable[dict[str, Any]] = (), key: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self.key = key
        """The columns of the primary key, if there is one."""

    def by_key(self) -> dict[str, dict[str, Any]]:
        if len(self.key) == 1:
            return {str(row[self.key[0]]): row for row in self}
        # A comma inside a value must not pass for the one between two values.
        return {",".join(re.sub(r"[,\\]", r"\\\g<0>", str(row[name])) for name in self.key): row for row in self}


def _row_differences(before: Rows, after: Rows, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if before.key and before.key == after.key:
        yield from differences(before.by_key(), after.by_key(), path)
        return
    yield from (((*path, "removed", at), row, MISSING) for at, row in enumerate(rows_without(before, after)))
    yield from (((*path, "added", at), MISSING, row) for at, row in enumerate(rows_without(after, before)))


def rows_without(rows: list[dict[str, Any]], others: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each of `others` cancels one equal row."""
    if not others:
        return rows
    # Only rows that agree in their first column can be equal, which spares most rows of a large table the `repr`.
    firsts, left = {_first_value(row) for row in others}, Counter(map(repr, others))
    kept = []
    for row in rows:
        if _first_value(row) in firsts and left[text := repr(row)]:
            left[text] -= 1
        else:
            kept.append(row)
    return kept


def _first_value(row: dict[str, Any]) -> str:
    return repr(next(iter(row.values()), None))


def differences(
    before: Any, after: Any, path: Path = (), within: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any, Any]]:
    """Each innermost `(path, before, after)` that differs. `True` is not `1`, and NaN is NaN."""
    if type(before) is type(after) and type(before).__module__ != "builtins":
        if before is after or id(before) in within:  # An object may refer back to one that holds it.
            return
        parts_of = attributes_of if fields_of(before) is None else fields_of
        if (parts := parts_of(before)) is not None:
            before, after, within = parts, parts_of(after) or {}, (*within, id(before))
    # Equality takes True for 1, which a repr does not. Both together cost far less than a walk.
    if type(before) in (dict, list) and _are_equal(before, after) and repr(before) == repr(after):
        return
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in {**before, **after}:
            yield from differences(before.get(key, MISSING), after.get(key, MISSING), (*path, key), within)
    elif isinstance(before, Rows) and isinstance(after, Rows):
        yield from _row_differences(before, after, path)
    elif isinstance(before, list) and isinstance(after, list):
        for position, pair in enumerate(zip_longest(before, after, fillvalue=MISSING)):
            yield from differences(*pair, (*path, position), within)
    elif isinstance(before, bool) != isinstance(after, bool) or not _are_same(before, after):
        yield path, before, after


def _are_same(before: Any, after: Any) -> bool:
    """Equality, except that no value differs from its own copy, as a `Random`, an array or a bound method would."""
    if _are_equal(before, after):
        return True
    if isinstance(before, Number):
        return isinstance(after, Number) and before != before and after != after
    if type(before) is not type(after) or isinstance(before, str):
        return False
    if isinstance(before, MethodType):
        return before.__func__ is after.__func__
    with suppress(Exception):
        return pickle.dumps(before) == pickle.dumps(after)
    return False


def _are_equal(before: Any, after: Any) -> bool:
    try:
        return bool(before == after)
    except RecursionError, TypeError, ValueError:  # Dataclasses that refer to each other, or arrays.
        return False


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or a pydantic model."""
    kind = type(value)
    if kind.__module__ == "builtins":
        return None
    if is_dataclass(kind):
        return {field.name: getattr(value, field.name, MISSING) for field in fields(kind)}
    return dict(value) if hasattr(kind, "__pydantic_fields__") else None


def has_property(value: Any, name: Any) -> bool:
    return isinstance(getattr(type(value), str(name), None), property | cached_property)


def attributes_of(value: Any, *, despite_equality: bool = False) -> dict[str, Any] | None:
    """The attributes of a plain object, which would otherwise differ from its own copy."""
    kind = type(value)
    if kind is SimpleNamespace:
        return dict(vars(value))
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return None
    is_value = any("__eq__" in vars(each) for each in kind.__mro__[:-1]) and not despite_equality
    if is_value or isinstance(value, Enum | type | BaseException | list | tuple | set | dict | str | int | float):
        return None
    state = object.__getstate__(value)
    parts = [each for each in (state if isinstance(state, tuple) else (state,)) if isinstance(each, dict)]
    return {name: item for part in parts for name, item in part.items()} or None
