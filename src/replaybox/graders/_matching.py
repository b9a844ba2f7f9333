"""Find a place in the state, and hold what a task expects against the typed values that a trial produced.

A path is `"orders.A100.status"` or `["orders", "A100", "status"]`. What is expected is often plain data from a file.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import PurePath
from typing import Any
from uuid import UUID

from replaybox._data.outcome import Outcome
from replaybox._errors import SandboxError
from replaybox._values.diff import MISSING, Path, Rows, attributes_of, dotted, fields_of, has_property

type Where = str | Sequence[Any]


def parse_path(where: Where) -> Path:
    if isinstance(where, str):
        return tuple(where.split(".")) if where else ()
    if not isinstance(where, list | tuple):
        raise SandboxError(f'A path into the state is text such as "orders.A100.status", or a list; not {where!r}.')
    return tuple(where)


def title(path: Path) -> str:
    return dotted(path) or "the state"


def entries(value: Any) -> Mapping[Any, Any] | None:
    """A mapping itself, or the fields of a model or a dataclass."""
    if isinstance(value, Mapping):
        return value
    fields = fields_of(value)
    return attributes_of(value) if fields is None else fields


def child(parent: Any, key: Any) -> tuple[Any, Any]:
    """The key as `parent` spells it, and the value under it or MISSING. The text "0" also finds the number 0."""
    position = int(key) if isinstance(key, str) and key.removeprefix("-").isdecimal() else key
    if (held := entries(parent)) is not None:
        for spelling in (key, position):
            if spelling in held:
                return spelling, held[spelling]
        if not isinstance(parent, Mapping) and has_property(parent, key):
            return key, getattr(parent, key)
    elif isinstance(parent, Rows) and parent.key:
        return key, parent.by_key().get(str(key), MISSING)
    elif isinstance(parent, list | tuple):
        if isinstance(position, int) and -len(parent) <= position < len(parent):
            return position, parent[position]
        if key in getattr(parent, "_fields", ()):
            return key, getattr(parent, key)
    return key, MISSING


def find(value: Any, path: Path) -> Any:
    """What lies at `path`, or MISSING. A key may itself hold dots, as an email address does."""
    if not path:
        return value
    for length in range(1, len(path) + 1):
        key = path[0] if length == 1 else dotted(path[:length])
        inner = value._rows_by_key(key) if isinstance(value, Outcome) and length < len(path) else None
        if inner is None:
            _, inner = child(value, key)
        if inner is not MISSING and (found := find(inner, path[length:])) is not MISSING:
            return found
    return MISSING


def rest_of_pattern(pattern: Path, path: Path) -> Path | None:
    """What `pattern` names below `path`: nothing if it covers all of `path`, None if they part. `*` is a wildcard."""
    for key in path:
        if not pattern:
            break
        lengths = (str(key).count(".") + 1, 1)
        length = next((n for n in lengths if fnmatchcase(str(key), _only_stars(dotted(pattern[:n])))), None)
        if length is None:
            return None
        pattern = pattern[length:]
    return pattern


def _only_stars(pattern: str) -> str:
    return pattern.replace("[", "[[]").replace("?", "[?]")


def matches(expected: Any, found: Any, *, partly: bool = False) -> bool:
    return next(mismatches(expected, found, partly=partly), None) is None


def mismatches(expected: Any, found: Any, path: Path = (), *, partly: bool = False) -> Iterator[tuple[Path, Any, Any]]:
    """Each innermost `(path, expected, found)` that disagrees. With `partly`, mappings may hold further keys."""
    if (wanted := entries(expected)) is not None and (held := entries(found)) is not None:
        seen = set()
        for key, item in wanted.items():
            key, value = child(held, key)
            seen.add(key)
            yield from mismatches(item, value, (*path, key), partly=partly)
        if not partly:
            yield from (((*path, key), MISSING, value) for key, value in held.items() if key not in seen)
    elif isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        for position, (item, value) in enumerate(zip_longest(expected, found, fillvalue=MISSING)):
            yield from mismatches(item, value, (*path, position), partly=partly)
    elif not _same(expected, found):
        yield path, expected, found


def _same(expected: Any, found: Any) -> bool:
    if expected is MISSING or found is MISSING:
        return False
    if callable(expected) and not isinstance(expected, type):
        return bool(expected(found))
    if isinstance(found, Enum) and not isinstance(expected, Enum):
        return _same(expected, found.value)
    if isinstance(expected, bool) != isinstance(found, bool):
        return False
    if isinstance(expected, str) and isinstance(found, Decimal | date | time | UUID | PurePath):
        with suppress(ValueError, ArithmeticError):
            parse = type(found).fromisoformat if isinstance(found, date | time) else type(found)
            return bool(parse(expected) == found)
        return False
    if isinstance(expected, list) and isinstance(found, Set):
        return all(item in found for item in expected) and len(expected) == len(set(expected)) == len(found)
    if (a := number(expected)) is not None and (b := number(found)) is not None:
        return (a.is_nan() and b.is_nan()) or a == b
    return not isinstance(expected, Mapping) and bool(expected == found)


def number(value: Any) -> Decimal | None:
    """A number as it would be written, so that 19.99 is Decimal("19.99"). None for anything else, booleans too."""
    if isinstance(value, float):
        return Decimal(float.__repr__(value))
    return Decimal(value) if isinstance(value, int | Decimal) and not isinstance(value, bool) else None
