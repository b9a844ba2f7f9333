"""Tell whether a call carries a value from a recorded answer that the backend no longer gives."""

import re
from contextlib import suppress

from replaybox._cassette.generated.alignment import is_reordering
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.generated.shapes import DIGIT, TOKEN, is_value, whole
from replaybox._values import Json
from replaybox._values.diff import MISSING
from replaybox._values.walk import JSON_TEXT, json_in, leaves

_SHORTEST_PREFIX = 4


def texts_of(data: Json) -> set[str]:
    return {str(value) for _, value, _ in leaves(data) if is_value(value)}


def values_at_stake(recorded: Json, found: list[Difference]) -> set[str]:
    """What an agent may have taken from the parts of an answer that are now otherwise, and from their rows."""
    values: set[str] = set()
    for path, old, new in found:
        if old is MISSING or is_reordering(old, new):
            continue
        part = recorded
        with suppress(LookupError):  # The path to a key ends in a step that leads nowhere.
            for step in path:
                if isinstance(part, dict) and part is not recorded:
                    values.update(str(value) for value in part.values() if is_value(value) and value != old)
                    values.update([step] if DIGIT.search(step) else [])
                part = json_in(part) if step == JSON_TEXT else part[step]
        kept_words = words_of(new) if new is not MISSING else set()
        kept_lines = set(new.splitlines()) if isinstance(new, str) else set()
        for line in (line for text in texts_of(old) for line in text.splitlines() if line not in kept_lines):
            values.add(line)
            values.update(word for word in TOKEN.findall(line) if DIGIT.search(word) or word not in kept_words)
    return values - {""}


def words_of(data: Json) -> set[str]:
    return {word for _, value, _ in leaves(data, keys=True) if is_value(value) for word in TOKEN.findall(str(value))}


def carried(args: Json, values: set[str]) -> str | None:
    """One of the values that the arguments hold, whole or shortened."""
    text = "\n".join(
        texts_of(args)
        | {
            value
            for path, value, _ in leaves(args, keys=True)
            if str(path[-1]).startswith("$key") and DIGIT.search(value)
        }
    )
    starts = tuple(word for word in TOKEN.findall(text) if len(word) >= _SHORTEST_PREFIX and DIGIT.search(word))
    for value in sorted(values):
        if (value in text and re.search(whole(value), text)) or (value.startswith(starts) and value.isalnum()):
            return value
    return None


def signs_of(data: Json) -> set[str]:
    """Words and starts of ids. A call that shares none with an answer carries nothing from it."""
    words = words_of(data)
    return words | {word[:_SHORTEST_PREFIX] for word in words if DIGIT.search(word) or len(word) >= 32}
