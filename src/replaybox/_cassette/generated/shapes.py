"""What the characters of a value say about it. No name and no word is interpreted here."""

import re
from datetime import datetime
from typing import Any

from replaybox._values.diff import Path
from replaybox._values.walk import KEY

TOKEN = re.compile(r"[^\W_]+")
DIGIT = re.compile(r"\d")
_COMPOUND = re.compile(r"[A-Za-z][_-][A-Za-z]|[a-z][A-Z]")


def is_value(value: Any) -> bool:
    """Whether a scalar could identify something."""
    return type(value) in (str, int, float) and value != ""


def is_time(value: Any) -> bool:
    """Whether a value is an ISO date or time, or a fraction, as seconds are. Many things may share one."""
    if type(value) is not str:
        return type(value) is float
    try:
        return value[4:5] == "-" and bool(datetime.fromisoformat(value.partition("[")[0]))
    except ValueError:
        return False


def is_unmistakable(value: Any) -> bool:
    """Whether the same characters elsewhere cannot be a number, a date or a word that means something else."""
    text = str(value)
    if not any(map(str.isalpha, text)):
        return len(text) >= 8 and not (len(text) == 10 and is_time(text))
    if DIGIT.search(text):
        return len(text) >= 3
    is_word = text.islower() or text.isupper() or text.istitle()
    return len(text) >= (20 if is_word else 6) and " " not in text


def is_long_id(text: str) -> bool:
    """Whether a value is itself even inside a longer word, as a UUID is after the `%2F` of a link."""
    return len(text) >= 16 and is_unmistakable(text) and not (text.isdigit() or " " in text or is_time(text))


def as_integer(value: Any) -> Any:
    """Some models give every number as a float, and a call with 7.0 is the call with 7."""
    return int(value) if type(value) is float and value.is_integer() else value


def squashed(text: str) -> str:
    return "".join(TOKEN.findall(text)).lower()


def is_compound(name: str) -> bool:
    """Whether a name has several words. `ticket_id` belongs to one kind of thing, but every kind has an `id`."""
    return bool(_COMPOUND.search(name))


def whole(text: str) -> str:
    """A pattern for `text` where it is no part of a longer word, decimal, address, date or time."""
    if text.isdigit() and not is_unmistakable(text):
        return rf"(?<![^\W_])(?<!\d[.:])(?<!\d{{4}}-)(?<!\d{{4}}-\d\d-){text}(?![^\W_]|[.:]\d|-\d\d-\d)"
    return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"


def place_of(path: Path) -> Path:
    """A path without what differs from row to row: positions in a list, and keys that may be ids."""
    place: list[object] = []
    for before, step in zip((None, *path), path, strict=False):
        if type(step) is int:
            is_cell = type(before) is int or before == "$tuple"
            place.append(step if is_cell else "$row")
        else:
            place.append(KEY if step.startswith(KEY) else "$row" if step[:1].isdigit() or _is_id(step) else step)
    return tuple(place)


def _is_id(key: str) -> bool:
    return len(DIGIT.findall(key)) > 1
