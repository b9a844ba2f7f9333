"""Read stored values without their classes: for graders of a stored run, and for showing values to people."""

from collections.abc import Iterator, Mapping
from typing import Any

from replaybox._values.decoding import Described, build, walk
from replaybox._values.forms import Fields, Json

_TOO_DEEP = "<nested too deeply>"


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


def decode_leniently(data: Json) -> Any:
    try:
        return walk(data, _build_or_stand_in)
    except RecursionError:
        return Described(_TOO_DEEP)


def render(data: Json) -> str:
    """One line much like the value's repr, the same whichever classes are loaded."""
    try:
        text = repr(walk(data, _build_for_show))
    except RecursionError:
        return _TOO_DEEP
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _build_or_stand_in(name: Any, fields: dict[Any, Any], tags: Fields) -> Any:
    try:
        return build(name, fields, tags)
    except Exception:
        if name is None:
            return fields | tags
        if "$value" in tags or "$secret" in tags:
            return tags.get("$value", tags.get("$secret"))
        return tags["$member"] if "$member" in tags else StandIn(_bare(name), fields, tags)


def _build_for_show(name: Any, fields: dict[Any, Any], tags: Fields) -> Any:
    if name is None:
        return _show_scalar(fields, tags)
    if "$member" in tags:
        return Described(f"{_bare(name)}.{tags['$member']}")
    if "$secret" in tags:
        return Described(f"{_bare(name)}('**********')")
    if "$value" in tags or "$dict" in tags:
        return Described(f"{_bare(name)}({tags.get('$value', tags.get('$dict'))!r})")
    if "$message" in tags:
        tags["$args"] = [tags["$message"]]
    return StandIn(_bare(name), fields, tags)


def _show_scalar(fields: dict[Any, Any], tags: Fields) -> Any:
    for tag in ("$datetime", "$date", "$time"):
        if type(tags.get(tag)) is str:
            return Described(f"{tag[1:]}({tags[tag].partition('[')[0]!r})")
    if "$int" in tags:
        return Described(tags["$int"])
    for tag in ("$set", "$frozenset"):
        # A real set's order would differ from one process to the next.
        if type(tags.get(tag)) is list and tags[tag]:
            text = f"{{{repr(tags[tag])[1:-1]}}}"
            return Described(text if tag == "$set" else f"frozenset({text})")
    return _build_or_stand_in(None, fields, tags)


def _bare(name: object) -> str:
    return str(name).partition(":")[2].rpartition("<locals>.")[2]
