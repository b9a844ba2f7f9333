"""Tell from a value, its field's name and its call whether it is a generated id, and of what. Pure."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from replaybox._cassette.rules import Query
from replaybox._values import Json
from replaybox._values.diff import Path
from replaybox._values.walk import Fields, is_named, leaves, words

ID_WORDS = words("id uuid guid pk key ref reference number no num code handle token")
PARTS = words("result yields error snapshot json body data args value url path")
MEASURES = words(
    "age amount balance capacity cent cost count day depth discount duration fee height hour length level limit max "
    "min minute month n offset page percent position price priority qty quantity rank rate rating score seat second "
    "size star status stock sum tax timeout total unit version week weight width year"
)
TIME_WORDS = words("at time timestamp date ts created updated expires")
_GENERIC = words(
    "add by cancel close create delete describe detail edit fetch find get http info insert list look lookup make "
    "modify new open patch post put qty quantity read remove rename reopen restock restore retrieve save set show "
    "start status up update"
)
"""Words that do not say what kind of thing a tool works on."""
_KINDS = ("table", "collection", "entity", "resource")
"""Arguments that tell a generic tool what kind of thing to work on."""
_PLURAL = re.compile(r"(?i)(?<!id)(?<![su])s$")
_TIME_TEXT = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:|$)")
_MIXED_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w-]+")


def subject_of(query: Query) -> str:
    """What a call is about: the table that it names, else its tool's name; for a request, its path's last noun."""
    url = query.args.get("url")
    if " " in query.tool and isinstance(url, str):
        segments = url.partition("?")[0].split("/")[3:]
        return next((segment for segment in reversed(segments) if re.fullmatch(r"[A-Za-z_-]{3,}", segment)), "")
    return next((kind for name in _KINDS if isinstance(kind := query.args.get(name), str)), query.tool)


def names_a_thing(query: Query) -> bool:
    """`list_comments` does. `set_status` does not, nor a lone verb such as `approve`."""
    subject = subject_of(query)
    is_verb = subject == query.tool and len(words(subject)) == 1 and not _PLURAL.search(subject)
    return not is_verb and bool(nouns_around((), subject))


def generated_ids(data: Json, volatile: Collection[str], about: str) -> Iterator[tuple[str, Any]]:
    """The ids in volatile fields, each with a label that ids of the same kind of thing share."""
    for fields, value, _ in leaves(data):
        if is_value(value) and is_named(fields, volatile) and not is_time(fields[-1], value):
            named = words(fields[-1])
            if isinstance(value, str) or (isinstance(value, int) and (named & ID_WORDS or not named & MEASURES)):
                yield (fields[-1] if named - ID_WORDS - PARTS else f"{fields[-1]} from {about}"), value


def looks_generated(path: Path, old: Any, new: Any) -> bool:
    """Whether two values look like ids or times, though nobody has declared so. A guess, fit only for advice."""
    name = "".join(field_names(path)[-1:])
    is_token = all(isinstance(value, str) and _MIXED_TOKEN.fullmatch(value) for value in (old, new))
    return is_value(old) and is_value(new) and bool(words(name) & ID_WORDS or is_time(name, old) or is_token)


def nouns_around(fields: Fields, about: str) -> frozenset[str]:
    """The nouns nearest to a field: the closest enclosing name that has any, else the tool's."""
    nouns = (words(name) - _GENERIC - PARTS - ID_WORDS for name in (*reversed(fields), about))
    return next(filter(None, nouns), frozenset())


def role_of(fields: Fields, value: Any, holder: Json) -> Fields:
    """`fields`, unless the shape belies their name: `orders: 2` is a count, and a row's later cells are no ids."""
    held = holder.get(fields[-1]) if fields and isinstance(holder, dict) else None
    held = held.get("$dict") if isinstance(held, dict) else held
    if isinstance(held, list):
        rows = (row.get("$tuple") if isinstance(row, dict) else row for row in held)
        return (*fields, "value") if any(isinstance(row, list) and value in row[1:] for row in rows) else fields
    return (*fields, "count") if type(held) is int and _PLURAL.search(fields[-1]) else fields


def field_names(path: Path) -> Fields:
    return tuple(part for part in path if isinstance(part, str) and not part.startswith("$"))


def is_value(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool) and value != ""


def is_unmistakable(value: Any) -> bool:
    """Whether the same characters elsewhere must mean the same thing."""
    text = str(value)
    if len(text) >= 7 or not isinstance(value, str) or text.isdigit():
        return len(text) >= 7
    return len(text) >= 5 and text.isupper() if text.isalpha() else len(text) >= 3


def is_time(field: str, value: Any) -> bool:
    return bool(words(field) & TIME_WORDS or _TIME_TEXT.match(str(value)))
