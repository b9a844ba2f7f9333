"""Put today's generated values into a call, and the recorded ones into its answer, or say why that is in doubt."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from replaybox._cassette.generated.alignment import Aligner, Tolerance
from replaybox._cassette.generated.learning import Generated
from replaybox._cassette.generated.pairs import LIVE, RECORDED, Mention, Pair
from replaybox._cassette.generated.shapes import (
    TOKEN,
    as_integer,
    is_compound,
    is_time,
    is_unmistakable,
    is_value,
    place_of,
    squashed,
)
from replaybox._cassette.rules import Query
from replaybox._values import Json
from replaybox._values.diff import Path
from replaybox._values.walk import field_names, is_key, is_named, last_name, leaves, replaced

type Ids = Sequence[tuple[str, str | None]]

_SHORTEST_HASH = 7
_MOST_CONTEXT = 60
_LAST_WORD = re.compile(r"[^\W\d]\w*[\W\d]*$")
_FIRST_WORD = re.compile(r"[\W\d]*\w+")


class Doubt(Exception):
    """A value may or may not be a generated one, or may be one of several."""

    def __init__(self, problem: str, place: str = "", sources: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.place = place
        """The key of the `ids` entry that would settle it, if one would."""
        self.sources = sources
        """The values that this entry could have, besides None."""


class Clash(Doubt):
    """The backend has given a new thing an id by which the trial knows another."""


class EarlierSample(NamedTuple):
    """The same answer as the backend gave it after an earlier `setup`, with the generated values of that time."""

    data: Json
    generated: Generated


class _Spot(NamedTuple):
    """A mention of a generated value in a call's arguments or answer."""

    path: Path
    text: str
    mention: Mention

    @property
    def found(self) -> str:
        return self.text[self.mention.start : self.mention.end]

    @property
    def is_whole(self) -> bool:
        return self.found == self.text

    def doubt(self) -> Doubt:
        place = last_name(self.path) or "".join(field_names(self.path)[-1:])
        where = f"`{place}`"
        if not self.is_whole:
            place, where = self._surroundings(), f"{self.text!r:.200}"
        pairs = [pair for pair in self.mention.pairs if pair.new is not None]
        if not pairs:
            label = self.mention.pairs[0].label
            problem = f"{self.found} in {where} was the generated {label}, and nothing shows what that is today"
            return Doubt(problem, place)
        sources = list(dict.fromkeys(pair.label for pair in pairs))
        return Doubt(f"{self.found} in {where} may or may not be the generated {' or '.join(sources)}", place, sources)

    def _surroundings(self) -> str:
        """The spot with the word nearest to it. Less, such as `= {}`, would also declare a quantity to be an id."""
        before, after = self.text[: self.mention.start][-_MOST_CONTEXT:], self.text[self.mention.end :][:_MOST_CONTEXT]
        if found := _LAST_WORD.search(before):
            return found[0] + "{}"
        found = _FIRST_WORD.match(after)
        return before + "{}" + (found[0] if found else after)


def to_live(generated: Generated, query: Query, args: dict[str, Json], ids: Ids) -> dict[str, Json]:
    """The arguments with today's values; the same object if none changes. Raises `Doubt`."""

    def decide(spot: _Spot) -> list[Pair]:
        pairs = _beyond_doubt(spot, query, ids)
        if pairs is None:
            raise spot.doubt()
        return pairs

    translated: dict[str, Json] = _translate(generated, RECORDED, args, decide)
    return translated


def to_recorded(
    generated: Generated, query: Query, live: Json, tolerance: Tolerance, ids: Ids, earlier: EarlierSample | None = None
) -> Json:
    """An answer with the values by which the cassette knows its things. Raises `Doubt`, which `earlier` may settle."""
    before: dict[Path, Any] = {}
    if earlier:
        matches = Aligner(tolerance, _AcrossSetups(generated, earlier.generated)).matches(live, earlier.data)
        before = {match.path: match.new for match in matches if match.is_sure}

    def decide(spot: _Spot) -> list[Pair]:
        pairs = _beyond_doubt(spot, query, ids)
        if pairs is None and spot.is_whole:
            pairs = _by_links(spot, query, generated)
        if pairs is None and earlier:
            pairs = _by_earlier_sample(
                spot, before.get(spot.path, spot.text if _is_fixed_key(spot, before) else None), earlier
            )
        if pairs is None and not tolerance.is_incidental(spot.path):
            raise spot.doubt()
        # Things that were made at one instant share a time, and a thing with two recorded ids keeps the first.
        if pairs and is_unmistakable(spot.found):
            return [next((pair for pair in pairs if pair.name == last_name(spot.path)), pairs[0])]
        return pairs or []

    recorded = _translate(generated, LIVE, live, decide)
    _refuse_clashes(generated, query, live, recorded, tolerance, before if earlier else None)
    generated.compare(query, recorded, live, tolerance)
    return recorded


def _translate(generated: Generated, side: int, data: Json, decide: Callable[[_Spot], list[Pair]]) -> Json:
    if not generated.has_changed:
        return data
    generated.read_unchanged()
    changes: dict[Path, Json] = {}
    for path, value, _ in leaves(data, keys=True):
        if not is_value(value):
            continue
        is_as_given = side == LIVE or str(value) in generated.sides[side].moved
        text, position, parts = str(value if is_as_given else as_integer(value)), 0, []
        for mention in generated.sides[side].mentions(text):
            spot = _Spot(path, text, mention)
            if (other := _counterpart(spot, decide(spot), side)) is not None:
                parts += [text[position : mention.start], other]
                position = mention.end
        if parts and type(value) is not str:
            changes[path] = float(parts[1]) if type(value) is float and type(parts[1]) is int else parts[1]
        elif parts:
            changes[path] = "".join(map(str, parts)) + text[position:]
    return replaced(data, changes)


def _counterpart(spot: _Spot, pairs: list[Pair], side: int) -> Any:
    """The one value that the pairs put in the spot's place, or None if it stays."""
    others = {str(pair[1 - side]): pair[1 - side] for pair in pairs if pair.new is not None}
    if len(others) > 1 and len({pair.label for pair in pairs}) == 1:
        raise Doubt(f"{spot.found} is the generated {pairs[0].label} of several things, and may mean any of them")
    if pairs and len(others) != 1:
        raise spot._replace(mention=spot.mention._replace(pairs=pairs)).doubt()
    for text, other in others.items():
        if spot.mention.is_fragment:
            return text[: len(spot.found)]
        if text != spot.found:
            return int(text) if text.isdigit() and str(int(text)) == text else other
    return None


def _beyond_doubt(spot: _Spot, query: Query, ids: Ids) -> list[Pair] | None:
    """The pairs that a spot means, by the user's word or because it cannot be anything else. None if in doubt."""
    pairs, found = spot.mention.pairs, spot.found
    is_prefix = all(any(str(each).startswith(found) for each in pair[:2]) and not is_time(pair.old) for pair in pairs)
    if spot.mention.is_fragment and not is_prefix:
        pairs = [pair._replace(new=None) for pair in pairs]
    name = _name_at(spot, query)
    for place, source in ids:
        if place == name or _is_at(spot, place):
            return _as_declared(spot, pairs, place, source) if source else []
    if spot.mention.is_fragment:
        return pairs if is_prefix and len(found) >= _SHORTEST_HASH and is_unmistakable(found) else None
    named = [pair for pair in pairs if name and squashed(pair.name) == squashed(name)]
    if is_unmistakable(found):
        return (named if is_time(found) else None) or pairs
    if is_compound(name) or not found.isdigit():
        return [pair for pair in named if not _is_about_another(pair, query)] or None
    return None


def _as_declared(spot: _Spot, pairs: list[Pair], place: str, source: str) -> list[Pair]:
    """The pairs that a place holds by the user's word. One id can come from many tools, and the user named one."""
    if declared := [pair for pair in pairs if pair.is_from(source)]:
        return declared
    if is_unmistakable(spot.found):
        return pairs
    field = source.rpartition(".")[2]
    # `note_id` is not `order_id`, but an `id` from another tool may be either.
    others = [pair for pair in pairs if pair.name == field or not (is_compound(field) and is_compound(pair.name))]
    if not others:
        return []
    labels = " or ".join(dict.fromkeys(pair.label for pair in others))
    problem = f"`{place}` is declared to hold {source}, but {spot.found} is known only as the generated {labels}"
    raise Doubt(problem, place, [field if pair.name == field else pair.label for pair in others[:1]])


def _name_at(spot: _Spot, query: Query) -> str:
    """The name that a value goes by: its field's, or in a request's URL that of the pattern's field."""
    if spot.is_whole:
        return last_name(spot.path)
    fields = query.args.get("fields") if spot.path == ("url",) else None
    names = [name for name, value in fields.items() if value == spot.found] if isinstance(fields, dict) else []
    return names[0] if len(names) == spot.text.split("/").count(spot.found) == 1 else ""


def _is_at(spot: _Spot, place: str) -> bool:
    if "{}" not in place:
        return f".{'.'.join(field_names(spot.path))}".endswith(f".{place}") and (spot.is_whole or not is_key(spot.path))
    before, after = (".*".join(map(re.escape, part.split("*"))) for part in place.split("{}"))
    search, start, end = partial(re.search, flags=re.DOTALL), spot.mention.start, spot.mention.end
    return bool(search(rf"{before}\Z", spot.text[:start]) and search(rf"\A{after}", spot.text[end:]))


def _is_about_another(pair: Pair, query: Query) -> bool:
    """Whether the two calls disagree on an argument that is no field of the thing, such as the table that it is in."""
    theirs, ours = pair.query.matched, query.matched
    shared = (theirs.keys() & ours.keys()) - pair.beside - {pair.name}
    is_request = "url" in shared
    return not is_request and any(type(ours[name]) is str and ours[name] != theirs[name] for name in shared)


def _by_links(spot: _Spot, query: Query, generated: Generated) -> list[Pair] | None:
    """What this place has been seen to hold, in other answers to the same call."""
    place, moved = place_of(spot.path), [pair for pair in spot.mention.pairs if pair.old != pair.new]
    if own := [pair for pair in spot.mention.pairs if (pair.query.identity, pair.place) == (query.identity, place)]:
        return own
    verdicts = [generated.links.get((query.identity, place, pair.origin)) for pair in moved]
    linked = [pair for pair, holds in zip(moved, verdicts, strict=True) if holds]
    is_settled = len({str(pair.old) for pair in linked}) == 1 or all(holds is False for holds in verdicts)
    return linked if is_settled else None


def _is_fixed_key(spot: _Spot, before: dict[Path, Any]) -> bool:
    """The aligner matches keys only where they are generated. Any other key that leads to a match is in both."""
    inside = (*spot.path[:-1], spot.text)
    return is_key(spot.path) and any(path[: len(inside)] == inside for path in before)


def _by_earlier_sample(spot: _Spot, earlier_value: Any, earlier: EarlierSample) -> list[Pair] | None:
    """An id changes with its thing from one `setup` to the next, and a number that equals it by chance does not."""
    now, then = TOKEN.findall(spot.text), TOKEN.findall(str(earlier_value))
    if not is_value(earlier_value) or len(now) != len(then):
        return None
    first, own = len(TOKEN.findall(spot.text[: spot.mention.start])), TOKEN.findall(spot.found)
    was = then[first : first + len(own)]

    def was_there(pair: Pair) -> bool:
        olds = earlier.generated.sides[RECORDED].by_value.get(str(pair.old), ())
        values = [each.new for each in olds if each.origin == pair.origin] or [pair.old]
        length = len(spot.found) if spot.mention.is_fragment else None
        return any(TOKEN.findall(str(value)[:length]) == was for value in values)

    fitting = [pair for pair in spot.mention.pairs if was_there(pair)]
    # If the id is the same after each setup, the samples cannot tell it from a number that is.
    return None if was == own and any(pair.old != pair.new for pair in fitting) else fitting


def _refuse_clashes(
    generated: Generated, query: Query, live: Json, recorded: Json, tolerance: Tolerance, before: dict[Path, Any] | None
) -> None:
    if not generated.has_changed:
        return
    by_old = generated.sides[RECORDED]
    for (path, value, _), (_, kept, _) in zip(leaves(live), leaves(recorded), strict=False):
        if str(value) in by_old.moved and value == kept and not is_time(value) and is_named(path, tolerance.volatile):
            pairs = [pair for pair in by_old.by_value[str(value)] if pair.name == last_name(path)]
            if any(pair.new == value for pair in pairs):
                continue
            # A value that a new `setup` leaves as it is, in a place of its own, is of another kind of thing.
            is_other_kind = before is not None and before.get(path) == value and not is_compound(last_name(path))
            for pair in pairs:
                if pair.new is not None and not (is_other_kind and pair.origin != (query.tool, place_of(path))):
                    raise Clash(f"the backend now gives {value!r} to something else, in `{last_name(path)}`")


class _AcrossSetups(NamedTuple):
    """Pairs the live values of now with those of an earlier `setup`, by way of the recorded ones."""

    now: Generated
    then: Generated

    def has_moved(self, text: str, side: int) -> bool:
        if not side:
            return text in self.now.sides[LIVE].moved
        # A link that was recorded after the earlier `setup` had no pair yet.
        is_recorded_link = text in self.now.sides[RECORDED].moved and is_unmistakable(text)
        return is_recorded_link or text in self.then.sides[LIVE].by_value

    def counterparts(self, path: Path, value: Any) -> set[str]:
        pairs = [
            pair
            for pair in self.now.sides[LIVE].by_value.get(str(value), ())
            if is_unmistakable(value) or pair.place == path
        ]
        then = self.then.sides[RECORDED].by_value
        return {str(each.new) for pair in pairs for each in then.get(str(pair.old), ()) if each.origin == pair.origin}
