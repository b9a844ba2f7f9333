"""The ignored values behind an answer, and how two answers compare apart from them."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.generated.shapes import whole
from replaybox._cassette.history import Key
from replaybox._cassette.rules import Query
from replaybox._values import Json, canonical
from replaybox._values.diff import MISSING
from replaybox._values.walk import leaves, replaced

MEASURES: dict[str, Callable[[Any], int]] = {
    "length": len,
    "size in bytes": lambda value: len(str(value).encode(errors="replace")),
    "number of words": lambda value: len(str(value).split()),
    "number of lines": lambda value: len(str(value).splitlines()),
}
_NUMBER = re.compile(r"(\d+)")


class Source(NamedTuple):
    """An ignored argument of a call or of a write before it, with the value that it had."""

    entry: Entry
    name: str
    value: Json

    @property
    def label(self) -> tuple[str, str]:
        return self.entry.query.tool, self.name

    @property
    def key(self) -> tuple[Entry, str]:
        return self.entry, self.name

    def __str__(self) -> str:
        return f"`{self.name}` of {self.entry.query.tool}"


type Changes = dict[tuple[Entry, str], tuple[Source, Json]]
"""The sources to which a trial gives another value, each with that value."""


def worded_calls(entry: Entry) -> list[Entry]:
    """The call itself and the writes that it can see, if they have ignored arguments."""
    found = [entry] if entry.query.rules.ignore else []
    for step in entry.ancestors() if entry.sees_writes else ():
        rules = step.query.rules
        if rules.ignore and not rules.read_only and (entry.query is SNAPSHOT or step.query.overlaps(entry.query)):
            found.append(step)
    return found


def changes_for(entry: Entry, query: Query, writes: Mapping[Key, Query]) -> Changes:
    """How the values behind a line differ from those of a trial, given the trial's call and its writes by key."""
    changes: Changes = {}
    for step in worded_calls(entry):
        changes |= own_changes(step, query if step is entry else writes.get(step.key, step.query))
    return changes


def own_changes(entry: Entry, query: Query) -> Changes:
    """How a call's ignored values differ from those of its line."""
    changes: Changes = {}
    recorded, actual = entry.query.free, query.free
    for name in recorded | actual if recorded is not actual else ():
        # A cookie or a cache-busting parameter that the recorded request lacked has left nothing to rewrite.
        if name not in recorded and name.startswith(("headers.", "query.")):
            continue
        if canonical(old := recorded.get(name)) != canonical(new := actual.get(name)):
            changes[entry, name] = Source(entry, name, old), new
    return changes


def fills_in(changes: Changes) -> bool:
    """Whether a value was recorded empty. It has left no trace, so any later answer may be one that shows it."""
    return any(is_empty(source.value) for source, _ in changes.values())


def is_empty(value: Json) -> bool:
    return value is None or value is MISSING or value in ("", [], {})


def measures_of(value: Json) -> dict[str, int]:
    return {name: measure(value) for name, measure in MEASURES.items()} if isinstance(value, str | list) else {}


def without_wording(data: Json, changes: Changes) -> Json:
    """An answer with the old and the new values taken out, so that two wordings of it are equal."""
    texts = {text for source, new in changes.values() for text in (source.value, new) if text and type(text) is str}
    if not texts:
        return data
    found = {}
    for path, value, _ in leaves(data, keys=True):
        if type(value) is str and (inside := [text for text in texts if text in value]):
            found[path] = re.sub("|".join(map(whole, sorted(inside, key=len, reverse=True))), "", value)
    return replaced(data, found)


def beyond_wording(found: list[Difference], changes: Changes) -> list[Difference]:
    """The differences that remain between two answers `without_wording`, other than a changed value or its length."""
    if not found:
        return found
    pairs = set()
    for source, new in changes.values():
        if type(source.value) is not str or type(new) is not str:
            olds, news = ({path: value for path, value, _ in leaves(side)} for side in (source.value, new))
            pairs |= {(str(olds.get(path, MISSING)), str(news.get(path, MISSING))) for path in olds | news}
            pairs.add((str(source.value), str(new)))
        before, after = measures_of(source.value or ""), measures_of(new or "")
        pairs |= {(str(before[name]), str(after[name])) for name in before.keys() & after.keys()}

    def is_explained(old: Json, new: Json) -> bool:
        if (str(old), str(new)) in pairs or (is_empty(old) and is_empty(new)):
            return True
        olds, news = _NUMBER.split(str(old)), _NUMBER.split(str(new))
        is_text = type(old) is type(new) is str and len(olds) == len(news)
        return is_text and all(one == other or (one, other) in pairs for one, other in zip(olds, news, strict=True))

    return [(path, old, new) for path, old, new in found if not (changes and is_explained(old, new))]
