"""Tell whether a call carries a value from a recorded answer that the backend no longer gives."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from replaybox._cassette.generated.alignment import is_reordering
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.generated.shapes import (
    DIGIT,
    TOKEN,
    as_integer,
    is_long_id,
    is_time,
    is_value,
    squashed,
    whole,
)
from replaybox._values import Json
from replaybox._values.diff import MISSING, Path
from replaybox._values.walk import JSON_TEXT, is_key, json_in, leaves, texts_in

_SHORTEST_PREFIX = 4


def texts_of(data: Json) -> set[str]:
    return {str(value) for _, value, _ in leaves(data) if is_value(value)}


def values_at_stake(recorded: Json, found: list[Difference]) -> set[str]:
    """What an agent may have taken from the parts of an answer that are now otherwise, and from their rows."""
    values: set[str] = set()
    for path, old, new in found:
        if old is MISSING:
            continue
        if is_reordering(old, new):
            values.update(_other_columns(recorded, path))
            continue
        for value in _beside(recorded, path, is_gone=new is MISSING):
            # An agent may take an id out of a link.
            values.update([value], [] if is_time(value) else filter(DIGIT.search, TOKEN.findall(value)))
        kept_words = words_of(new) if new is not MISSING else set()
        kept_lines = set(new.splitlines()) if isinstance(new, str) else set()
        for line in (line for text in texts_of(old) for line in text.splitlines() if line not in kept_lines):
            values.add(line)
            values.update(word for word in TOKEN.findall(line) if DIGIT.search(word) or word not in kept_words)
    return values - {""}


def _containers(data: Json, path: Path) -> Iterator[tuple[Json, Any]]:
    """Each list and mapping on the way to a part, below the answer's own, with the step that is taken from it."""
    with suppress(LookupError):  # The path to a key ends in a step that leads nowhere.
        for depth, step in enumerate(path):
            if depth and step != JSON_TEXT:
                yield data, step
            data = json_in(data) if step == JSON_TEXT else data[step]


def _beside(data: Json, path: Path, *, is_gone: bool) -> Iterator[str]:
    """The other values of the rows that a part is in, and the keys that those rows may be filed under."""
    containers = list(_containers(data, path))
    before: object = None
    for container, step in containers:
        if isinstance(container, dict):
            yield from (str(value) for name, value in container.items() if is_value(value) and name != step)
            if DIGIT.search(step) or (is_gone and container is containers[-1][0]):
                yield step
        elif type(before) is int or before == "$tuple":  # The list is a row of cells, and no list of rows.
            yield from (str(value) for at, value in enumerate(container) if is_value(value) and at != step)
        before = step


def _other_columns(data: Json, path: Path) -> Iterator[str]:
    """A table may be held as one list for each column. If one is in another order, the others name other rows."""
    for container, step in _containers(data, path):
        if isinstance(container, dict) and step == path[-1] and isinstance(column := container[step], list):
            for other in container.values():
                if isinstance(other, list) and other is not column and len(other) == len(column):
                    yield from (str(value) for value in other if is_value(value))


def words_of(data: Json) -> set[str]:
    return set(TOKEN.findall("\n".join(texts_in(data))))


def carried(args: Json, values: set[str]) -> str | None:
    """One of the values that the arguments hold, whole, shortened or spelt otherwise."""
    # A key is most often the name of a field, so one without a digit counts only if it is the whole value.
    keys = {key for path, key, _ in leaves(args, keys=True) if is_key(path) and len(path) > 1}
    integers = {str(as_integer(value)) for _, value, _ in leaves(args) if type(value) is float}
    text = "\n".join(texts_of(args) | integers | {key for key in keys if DIGIT.search(key) or key in values})
    starts = tuple(word for word in TOKEN.findall(text) if len(word) >= _SHORTEST_PREFIX and DIGIT.search(word))
    plain = squashed(text)
    for value in sorted(values):
        if is_long_id(value) and squashed(value) in plain:
            return value
        if (value in text and re.search(whole(value), text)) or (value.startswith(starts) and value.isalnum()):
            return value
    return None


def signs_of(data: Json) -> set[str]:
    """Words and starts of ids. A call that shares none with an answer carries nothing from it."""
    words = words_of(data)
    return words | {word[:_SHORTEST_PREFIX].lower() for word in words if DIGIT.search(word) or len(word) >= 32}
