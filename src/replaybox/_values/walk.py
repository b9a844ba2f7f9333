"""Visit and replace the parts of encoded values, seeing through the codec's tags and into JSON that is held as text."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from replaybox._values import json_layout
from replaybox._values.diff import Path
from replaybox._values.forms import Json

KEY = "$key:"
"""Starts the last step of the path to a mapping's key, as opposed to its value."""
JSON_TEXT = "$json"
"""The step from a text to the JSON that it holds."""
_OPENS_JSON = "{[ \t\r\n"
_NO_TEXT = frozenset({int, float, bool, type(None)})

type Leaf = tuple[Path, Any, Json]
"""A scalar's path, the scalar, and the nearest mapping that holds it."""


def json_in(value: Json) -> Json:
    """The object or array that a text spells, else None."""
    if type(value) is not str or value[:8].lstrip()[:1] not in ("{", "["):
        return None
    try:
        return msgspec.json.decode(value)
    except ValueError, RecursionError:
        return None


def leaves(data: Json, path: Path = (), row: Json = None, *, keys: bool = False) -> Iterator[Leaf]:
    """Each scalar. With `keys`, each key too, because backends file records under their ids."""
    if isinstance(data, dict):
        for key, value in data.items():
            if key[:1] != "$":
                if keys:
                    yield (*path, KEY + key), key, None
                if type(value) in _NO_TEXT or (type(value) is str and value[:1] not in _OPENS_JSON):
                    yield (*path, key), value, data
                else:
                    yield from leaves(value, (*path, key), data, keys=keys)
            elif key != "$class":
                yield from leaves(value, (*path, key), row, keys=keys)
    elif isinstance(data, list):
        for position, value in enumerate(data):
            if type(value) in _NO_TEXT or (type(value) is str and value[:1] not in _OPENS_JSON):
                yield (*path, position), value, row
            else:
                yield from leaves(value, (*path, position), row, keys=keys)
    elif parsed := json_in(data):
        yield from leaves(parsed, (*path, JSON_TEXT), row, keys=keys)
    else:
        yield path, data, row


def texts_in(data: Json) -> set[str]:
    """The text of each key, string and number among the `leaves`. Without their paths this is several times quicker."""
    found: set[str] = set()
    pending = [data]
    for value in pending:
        if isinstance(value, str):
            if value[:1] in _OPENS_JSON and (parsed := json_in(value)):
                pending.append(parsed)
            else:
                found.add(value)
        elif isinstance(value, dict):
            for key, item in value.items():
                if key[:1] != "$":
                    found.add(key)
                if key != "$class":
                    pending.append(item)
        elif isinstance(value, list):
            pending += value
        elif not (value is None or isinstance(value, bool)):
            found.add(str(value))
    return found


def replaced(data: Json, changes: Mapping[Path, Json]) -> Json:
    """A copy with a new part at each path. What does not change is shared, and JSON text keeps its layout."""
    if not changes or () in changes:
        return changes.get((), data)
    below: dict[Any, dict[Path, Json]] = defaultdict(dict)
    for path, value in changes.items():
        below[path[0]][path[1:]] = value
    if isinstance(data, list):
        return [replaced(value, below[at]) if at in below else value for at, value in enumerate(data)]
    if isinstance(data, dict):
        return {str(replaced(key, below[KEY + key])): replaced(value, below[key]) for key, value in data.items()}
    parsed = json_in(data)
    changed = replaced(parsed, below[JSON_TEXT])
    # A text that is all ASCII shows no escapes, but this spacing is that of `json.dumps` with its defaults.
    if json.dumps(parsed) == data:
        return json.dumps(changed)
    return json_layout.write(changed, json_layout.layout_of(data.encode(), parsed)).decode()


def field_names(path: Path) -> tuple[str, ...]:
    """A path without list positions and tags."""
    return tuple(step for step in path if type(step) is str and step[:1] != "$")


def last_name(path: Path) -> str:
    """The name of the field that holds a value; a key has none."""
    for step in () if is_key(path) else reversed(path):
        if type(step) is str and step[:1] != "$":
            return step
    return ""


def is_key(path: Path) -> bool:
    return bool(path) and type(step := path[-1]) is str and step.startswith(KEY)


def is_named(path: Path, names: Collection[str]) -> bool:
    """Whether one of `names` is a field on the way, or a dotted run of them."""
    return bool(names) and _is_named(field_names(path), frozenset(names))


@lru_cache(maxsize=4096)
def _is_named(fields: tuple[str, ...], names: frozenset[str]) -> bool:
    dotted = f".{'.'.join(fields)}."
    return any(f".{name}." in dotted for name in names)
