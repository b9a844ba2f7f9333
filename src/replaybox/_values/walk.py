"""Visit encoded values by field name, seeing through the codec's tags."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import Any

from replaybox._values import Json

Fields = tuple[str, ...]
"""The names of the fields that lead to a value. List positions and tags are left out."""


def leaves(data: Json, fields: Fields = (), holder: Json = None) -> Iterator[tuple[Fields, Any, Json]]:
    """Each scalar, with the fields that lead to it and the mapping that holds it."""
    if isinstance(data, dict):
        for key, value in data.items():
            if not key.startswith("$"):
                yield from leaves(value, (*fields, key), data)
            elif key != "$class":
                yield from leaves(value, fields, holder)
    elif isinstance(data, list):
        for value in data:
            yield from leaves(value, fields, holder)
    else:
        yield fields, data, holder


def rewrite(data: Json, change: Callable[[Fields, Any, Json], Json], fields: Fields = (), holder: Json = None) -> Json:
    """A copy with each scalar passed through `change(fields, scalar, holder)`.

    Keys are passed too, because backends file records under their ids. A key is its own holder.
    """
    if isinstance(data, dict):
        copy = {}
        for key, value in data.items():
            if not key.startswith("$"):
                copy[str(change(fields, key, key))] = rewrite(value, change, (*fields, key), data)
            else:
                copy[key] = value if key == "$class" else rewrite(value, change, fields, holder)
        return copy
    if isinstance(data, list):
        return [rewrite(value, change, fields, holder) for value in data]
    return change(fields, data, holder)


def is_named(fields: Fields, names: Collection[str]) -> bool:
    """Whether one of `names` is a field on the way, or a dotted run of them."""
    path = f".{'.'.join(fields)}."
    return any(f".{name}." in path for name in names)


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    """The singular, lower-case words of a name: `refundIds` gives refund and id."""
    found = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return frozenset(re.sub(r"ies$", "y", re.sub(r"(?<=[^se])s$|(?<=[^i]e)s$", "", word)) or word for word in found)


def whole(text: str) -> str:
    """A pattern for `text` where it is not part of a longer word."""
    return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
