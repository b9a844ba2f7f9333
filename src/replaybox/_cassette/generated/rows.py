"""Recognise, in a live answer, a thing that another line of the cassette already knows by an id."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from replaybox._cassette.generated.alignment import Tolerance
from replaybox._cassette.generated.learning import Generated
from replaybox._cassette.generated.pairs import LIVE, RECORDED, Pair
from replaybox._cassette.generated.shapes import DIGIT, is_time, is_unmistakable, is_value, place_of
from replaybox._cassette.rules import Query
from replaybox._values import Json
from replaybox._values.diff import Path
from replaybox._values.walk import is_named, last_name, leaves


class Thing(NamedTuple):
    """A generated id, with the fields of its row that do not depend on it."""

    id: Any
    path: Path
    fields: frozenset[tuple[str, Any]]
    may_be_new: bool = False
    """Whether a write gave it without naming it. `{"id": 7, "status": "open"}` is then no short form of another row."""
    asked_for: Query | None = None
    """The call, if the thing is its whole answer and only the arguments say which thing that is."""

    def agrees_with(self, other: Thing) -> bool:
        """Whether one row has all the fields of the other."""
        one, another = self.asked_for, other.asked_for
        if one and another and one.tool == another.tool and one.identity != another.identity:
            return False
        fewer, more = sorted((self, other), key=lambda thing: len(thing.fields))
        return fewer.fields == more.fields or (fewer.fields < more.fields and not fewer.may_be_new)

    def is_paired(self, generated: Generated, side: int) -> bool:
        pairs = generated.sides[side].by_value.get(str(self.id), ())
        return any(is_unmistakable(self.id) or pair.name == last_name(self.path) for pair in pairs)

    @property
    def is_recognisable(self) -> bool:
        """Whether its row could identify it. A volatile sentence says more than an id, and `type: "text"` is a tag."""
        text = str(self.id)
        is_id = len(text.split()) == 1 and (bool(DIGIT.search(text)) or is_unmistakable(text))
        return is_id and any(value != last_name(self.path) for _, value in self.fields)


def things_in(query: Query, data: Json, tolerance: Tolerance) -> Iterator[Thing]:
    given = {value for _, value, _ in leaves(query.args)}
    volatile = tolerance.volatile
    ids = [(path, id, row) for path, id, row in leaves(data) if is_value(id) and is_named(path, volatile)]
    ids = [(path, id, row) for path, id, row in ids if not is_time(id)]
    outermost = min((len(path) for path, _, _ in ids), default=0)
    for path, id, row in ids:
        fields = frozenset(
            (name, value)
            for name, value in (row or {}).items()
            if is_value(value) and not is_named((*path[:-1], name), volatile) and f"/{id}" not in str(value)
        )
        is_unnamed = given.isdisjoint(value for _, value in fields)
        is_whole_answer = len(path) == outermost and not any(type(step) is int for step in path[-2:])
        may_be_new = is_unnamed and not query.rules.read_only
        yield Thing(id, path, fields, may_be_new, query if is_unnamed and is_whole_answer else None)


def pair_things(generated: Generated, query: Query, live: list[Thing], recorded: Iterable[Thing]) -> None:
    """Pair ids whose rows agree, if neither has another such partner."""
    by_field: dict[tuple[str, Any], list[Thing]] = {}
    for thing in recorded:
        if thing.is_recognisable and not thing.is_paired(generated, RECORDED):
            for field in thing.fields:
                by_field.setdefault(field, []).append(thing)
    found = {}
    for thing in live:
        near = min((by_field[field] for field in thing.fields if field in by_field), key=len, default=[])
        same = [each for each in near if each.agrees_with(thing)]
        ids = {each.id for each in same if last_name(each.path) == last_name(thing.path)}
        if len(ids) == 1 and thing.is_recognisable and not thing.is_paired(generated, LIVE):
            found[thing.id, ids.pop()] = thing
    partners = Counter(old for _, old in found)
    for (new, old), thing in found.items():
        if partners[old] == 1:
            generated.add(Pair(old, new, query, place_of(thing.path)))
