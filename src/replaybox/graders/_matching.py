"""Hold what a task expects, often plain data from a task file, against the typed values that a trial produced."""

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import zip_longest
from pathlib import PurePath
from typing import Any
from uuid import UUID

from replaybox._values.diff import MISSING, Path
from replaybox.graders._paths import child, entries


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
