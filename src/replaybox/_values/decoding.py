"""Rebuild values from JSON data, or read them without their classes for graders of a stored run and for people.

The data may come from anyone, so it can name only classes that are already loaded.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from replaybox._errors import SandboxError, how_to
from replaybox._values import classes, exceptions, libraries, objects, records, scalars
from replaybox._values.forms import ATOMS, Fields, Json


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


class StandIn(Mapping[Any, Any]):
    """An object whose class is not at hand. Its fields are both attributes and items."""

    def __init__(self, name: str, fields: dict[Any, Any], tags: Fields) -> None:
        self.__dict__.update({key: item for key, item in fields.items() if type(key) is str and key[:2] != "__"})
        self.__name, self.__fields, self.__tags = name, fields, tags
        if "$args" in tags:
            self.args = tags["$args"]

    def __getitem__(self, key: object) -> Any:
        return self.__fields[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__fields)

    def __len__(self) -> int:
        return len(self.__fields)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        # A field may be called `items`, which hides the method that Mapping compares with.
        if isinstance(other, StandIn):
            return repr(self) == repr(other)
        return self.__fields == other

    def __hash__(self) -> int:
        return hash(self.__name)

    def __repr__(self) -> str:
        args = self.__tags.get("$args")
        if type(args) is list and args:
            return f"{self.__name}({', '.join(map(repr, args))})"
        return f"{self.__name}({', '.join(f'{key}={item!r}' for key, item in self.__fields.items())})"

    def __str__(self) -> str:
        args = self.__tags.get("$args")
        if type(args) is list:
            return str(self.__tags.get("$message", Exception(*args)))
        return repr(self)


_TAGS: dict[str, Callable[[Any], Any]] = {
    **scalars.READERS,
    "$deque": lambda parts: deque(*parts),
    "$dict": dict,
    "$frozendict": frozendict,
    "$frozenset": frozenset,
    "$items": lambda pairs: dict(pairs).items(),
    "$keys": lambda keys: dict.fromkeys(keys).keys(),
    "$mappingproxy": MappingProxyType,
    "$memoryview": lambda parts: memoryview(parts[0]).cast(*parts[1:]) if parts[0] else memoryview(b""),
    "$range": lambda parts: range(*parts),
    "$repr": Described,
    "$sentinel": classes.find_sentinel,
    "$set": set,
    "$tuple": tuple,
    "$values": lambda values: dict(enumerate(values)).values(),
}
_CLASS_LISTS = frozenset({"$bases", "$generic"})
# Called with a class's name, or None, and the decoded fields and "$" entries.
type _Build = Callable[[Any, dict[Any, Any], Fields], Any]
_TOO_DEEP = "<nested too deeply>"


def decode(data: Json, *, lenient: bool = False) -> Any:
    """A fresh value that shares nothing with the data.

    With `lenient`, an object that cannot be rebuilt becomes a stand-in with the same fields, and nothing is raised.
    """
    try:
        return _walk(data, _build_or_stand_in if lenient else _build)
    except SandboxError:
        raise
    except Exception as error:
        if lenient and isinstance(error, RecursionError):
            return Described(_TOO_DEEP)
        raise SandboxError(
            f"A recorded value is malformed ({type(error).__name__}: {str(error)[:200]}). "
            f"Correct it in the cassette, or record again with {how_to.get().record_again}."
        ) from None


def _walk(data: Json, build: _Build) -> Any:
    """Decode from the leaves up, leaving each mapping that has tags to `build`."""
    if type(data) is list:
        return [item if type(item) in ATOMS else _walk(item, build) for item in data]
    if type(data) is not dict:
        return data
    fields: dict[Any, Any] = {}
    tags: Fields = {}
    for key, item in data.items():
        if type(item) not in ATOMS and key not in _CLASS_LISTS:
            item = _walk(item, build)
        if "$" not in key or key[0] != "$":
            fields[key] = item
        elif key[1:2] == "$":
            fields[key[1:]] = item
        else:
            tags[key] = item
    return build(tags.pop("$class", None), fields, tags) if tags else fields


def _build(name: Any, fields: dict[Any, Any], tags: Fields) -> Any:
    if name is None:
        tag = next(iter(tags))
        if fields or len(tags) > 1 or tag not in _TAGS:
            raise ValueError(f'{tag!r} is no tag here; write a key of your own that starts with "$" as "${tag}"')
        return _TAGS[tag](tags[tag])
    if "$dict" in tags:
        fields.update(tags["$dict"])
    if libraries.MARK in tags:
        return libraries.build(name, fields, tags)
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


def render(data: Json) -> str:
    """One line much like the value's repr, the same whichever classes are loaded."""
    try:
        text = repr(_walk(data, _build_for_show))
    except RecursionError:
        return _TOO_DEEP
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _build_or_stand_in(name: Any, fields: dict[Any, Any], tags: Fields) -> Any:
    try:
        return _build(name, fields, tags)
    except Exception:
        if name is None:
            return fields | tags
        if "$value" in tags or "$secret" in tags:
            return tags.get("$value", tags.get("$secret"))
        return tags["$member"] if "$member" in tags else StandIn(_bare_name(name), fields, tags)


def _build_for_show(name: Any, fields: dict[Any, Any], tags: Fields) -> Any:
    if name is None:
        return _show_scalar(fields, tags)
    if "$member" in tags:
        return Described(f"{_bare_name(name)}.{tags['$member']}")
    if "$secret" in tags:
        return Described(f"{_bare_name(name)}('**********')")
    if "$value" in tags or "$dict" in tags:
        return Described(f"{_bare_name(name)}({tags.get('$value', tags.get('$dict'))!r})")
    if "$message" in tags:
        tags["$args"] = [tags["$message"]]
    return StandIn(_bare_name(name), fields, tags)


def _show_scalar(fields: dict[Any, Any], tags: Fields) -> Any:
    for tag in ("$datetime", "$date", "$time"):
        if type(tags.get(tag)) is str:
            return Described(f"{tag[1:]}({tags[tag].partition('[')[0]!r})")
    if "$sentinel" in tags:
        return Described(_bare_name(tags["$sentinel"]))
    if "$int" in tags:
        return Described(tags["$int"])
    for tag in ("$set", "$frozenset"):
        # A real set's order would differ from one process to the next.
        if type(tags.get(tag)) is list and tags[tag]:
            text = f"{{{repr(tags[tag])[1:-1]}}}"
            return Described(text if tag == "$set" else f"frozenset({text})")
    return _build_or_stand_in(None, fields, tags)


def _bare_name(name: object) -> str:
    return str(name).partition(":")[2].rpartition("<locals>.")[2]
