"""Rebuild values from JSON data. The data may come from anyone: it can name only classes that are already loaded."""

from collections import deque
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from replaybox._errors import SandboxError
from replaybox._values import classes, exceptions, objects, records, scalars
from replaybox._values.forms import ATOMS, Fields, Json

TAGS: dict[str, Callable[[Any], Any]] = {
    **scalars.READERS,
    "$deque": lambda parts: deque(*parts),
    "$dict": dict,
    "$frozenset": frozenset,
    "$items": lambda pairs: dict(pairs).items(),
    "$keys": lambda keys: dict.fromkeys(keys).keys(),
    "$mappingproxy": MappingProxyType,
    "$range": lambda parts: range(*parts),
    "$set": set,
    "$tuple": tuple,
    "$values": lambda values: dict(enumerate(values)).values(),
}
_CLASS_LISTS = frozenset({"$bases", "$generic"})
# Called with a class's name, or None, and the decoded fields and "$" entries.
Build = Callable[[Any, dict[Any, Any], Fields], Any]


class Described:
    """What is left of a value that could not be stored: its repr."""

    __slots__ = ("_text",)

    def __init__(self, text: object) -> None:
        self._text = str(text)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Described) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


TAGS["$repr"] = Described


def decode(data: Json, *, lenient: bool = False) -> Any:
    """A fresh value that shares nothing with the data.

    With `lenient`, an object that cannot be rebuilt becomes a stand-in with the same fields, and nothing is raised.
    """
    if lenient:
        from replaybox._values.stand_ins import decode_leniently

        return decode_leniently(data)
    try:
        return walk(data, build)
    except SandboxError:
        raise
    except Exception as error:
        raise SandboxError(
            f"A recorded value is malformed ({type(error).__name__}: {str(error)[:200]}). "
            "Correct it in the cassette, or record again with --fresh."
        ) from None


def walk(data: Json, build: Build) -> Any:
    """Decode from the leaves up, leaving each mapping that has tags to `build`."""
    if type(data) is list:
        return [item if type(item) in ATOMS else walk(item, build) for item in data]
    if type(data) is not dict:
        return data
    fields: dict[Any, Any] = {}
    tags: Fields = {}
    for key, item in data.items():
        if type(item) not in ATOMS and key not in _CLASS_LISTS:
            item = walk(item, build)
        if "$" not in key or key[0] != "$":
            fields[key] = item
        elif key[1:2] == "$":
            fields[key[1:]] = item
        else:
            tags[key] = item
    return build(tags.pop("$class", None), fields, tags) if tags else fields


def build(name: Any, fields: dict[Any, Any], tags: Fields) -> Any:
    if name is None:
        tag = next(iter(tags))
        if fields or len(tags) > 1 or tag not in TAGS:
            raise ValueError(f'{tag!r} is no tag here; write a key of your own that starts with "$" as "${tag}"')
        return TAGS[tag](tags[tag])
    if "$dict" in tags:
        fields.update(tags["$dict"])
    try:
        cls = classes.find(name)
    except classes.ClassNotLoaded:
        if "$bases" in tags:
            cls = exceptions.remake_class(name, tags["$bases"])
        elif "$generic" in tags:
            cls = records.parametrise(tags["$generic"])
        else:
            raise
    form = objects.form_of(cls)
    if form is None:
        raise SandboxError(
            f"The recorded value is a {name}, which is not a type that replaybox rebuilds. "
            f"If it was stored through register_type({cls.__name__}, ...), make that call before replaying too."
        )
    return form.build(fields, tags)
