"""Compare two answers to one call, and learn from them what each generated value has become."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from replaybox._cassette.generated.alignment import Aligner, Match, Tolerance, changed_words
from replaybox._cassette.generated.pairs import LIVE, RECORDED, Pair, Pairs
from replaybox._cassette.generated.shapes import TOKEN, is_compound, is_time, is_unmistakable, is_value, place_of
from replaybox._cassette.history import Identity
from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query
from replaybox._redaction.secrets import PLACEHOLDER
from replaybox._values import Json, essence
from replaybox._values.diff import Path, differences
from replaybox._values.walk import is_named, last_name, leaves

_CLOCK = re.compile(r"\d:\d\d(?!\d)")

type Difference = tuple[Path, Any, Any]
type Links = dict[tuple[Identity, Path, tuple[str, Path]], bool | None]
"""Whether a place in a call's answer holds the generated values of some origin. None if it has been seen both ways."""


class Generated:
    """What the backend has shown of its generated values since one `setup`."""

    def __init__(self, links: Links | None = None) -> None:
        self.sides = (Pairs(RECORDED), Pairs(LIVE))
        self.links: Links = {} if links is None else links
        self.has_small_changes = False
        """Whether a value has changed that something else could equal by chance."""
        self._unchanged: dict[object, tuple[Query, Json, Tolerance]] = {}

    @property
    def has_changed(self) -> bool:
        return bool(self.sides[RECORDED].moved)

    def add(self, pair: Pair) -> bool:
        if pair.old != pair.new and not is_unmistakable(pair.old):
            self.has_small_changes = True
        if pair.new is not None:
            self.sides[LIVE].add(pair)
        return self.sides[RECORDED].add(pair)

    def read_unchanged(self) -> None:
        """Note the values that came again as they were. That matters only once some other value has changed."""
        while self._unchanged:
            query, data, tolerance = self._unchanged.popitem()[1]
            for path, value, _ in leaves(data):
                self._note_unchanged(query, path, value, tolerance)

    def compare(self, query: Query, recorded: Json, live: Json, tolerance: Tolerance) -> list[Difference]:
        """Learn from two answers, and return the differences that generated values and the options do not explain."""
        if recorded is live or to_json(recorded) == to_json(live):
            if tolerance.volatile:  # Of the snapshots, which are large, the latest is enough.
                self._unchanged[query.tool and len(self._unchanged)] = query, live, tolerance
            return []
        recorded, live = essence(recorded), essence(live)
        rows = {path[:-1]: row for path, _, row in leaves(recorded)}
        while True:
            matches = list(Aligner(tolerance, _KnownPairs(self, query.tool)).matches(recorded, live))
            pairs = [pair for match in matches for pair in _pairs_in(match, query, tolerance, rows)]
            learned = [self.add(pair) for pair in pairs]
            found = list(self._unexplained(query, matches, tolerance))
            # What was just learned may tell apart the rows that refer to it.
            if not (any(learned) and (found or any(pair.new is None for pair in pairs))):
                return found

    def _unexplained(self, query: Query, matches: list[Match], tolerance: Tolerance) -> Iterator[Difference]:
        # Rows that cannot be told apart teach nothing, but an id in a link still differs only as the row's id does.
        unsure = {(str(each.old), str(each.new)) for each in matches if is_named(each.path, tolerance.volatile)}
        for path, old, new, is_sure in matches:
            is_same = next(differences(old, new), None) is None
            if is_sure and is_value(old) and is_value(new):
                self._note_links(query, path, old, new)
            if is_same and is_sure:
                self._note_unchanged(query, path, old, tolerance)
            if is_same or is_named(path, tolerance.volatile):
                continue
            if self._explains(old, new, unsure):
                if is_sure:  # The agent may pass on a link, or an id under this other name.
                    self.add(Pair(old, new, query, place_of(path)))
            elif not tolerance.is_incidental(path):
                yield path, old, new

    def _explains(self, old: Any, new: Any, also: Collection[tuple[str, str]]) -> bool:
        """Whether two scalars differ only as known pairs do. With both in hand, nothing is a guess."""
        if not (is_value(old) and type(old) is type(new)):
            return False
        options = {one: [other] for one, other in also if one != other and one in str(old)}
        text, position, pattern = str(old), 0, ""
        for start, end, pairs, is_fragment in self.sides[RECORDED].mentions(text):
            news = [str(pair.new)[: end - start if is_fragment else None] for pair in pairs if pair.new is not None]
            choices = [text[start:end], *news, *options.get(text[start:end], ())]
            pattern += f"{re.escape(text[position:start])}(?:{'|'.join(map(re.escape, choices))})"
            position = end
        return bool(position and re.fullmatch(pattern + re.escape(text[position:]), str(new)))

    def _note_unchanged(self, query: Query, path: Path, value: Any, tolerance: Tolerance) -> None:
        is_id = is_named(path, tolerance.volatile) or (is_compound(last_name(path)) and str(value).isdigit())
        if is_id and is_value(value):
            self.add(Pair(value, value, query, place_of(path)))

    def _note_links(self, query: Query, path: Path, old: Any, new: Any) -> None:
        recorded, live = self.sides
        for pair in [*recorded.by_value.get(str(old), ()), *live.by_value.get(str(new), ())]:
            if pair.new not in (None, pair.old) and not is_unmistakable(pair.old):
                self.note_link(query, path, pair, (str(pair.old), str(pair.new)) == (str(old), str(new)))

    def note_link(self, query: Query, path: Path, pair: Pair, holds: bool) -> None:
        key = (query.identity, place_of(path), pair.origin)
        self.links[key] = holds if self.links.get(key, holds) is holds else None


class _KnownPairs(NamedTuple):
    """The pairs as the aligner asks for them, for an answer of one tool."""

    generated: Generated
    tool: str

    def has_moved(self, text: str, side: int) -> bool:
        return text in self.generated.sides[side].moved

    def counterparts(self, path: Path, value: Any) -> set[str]:
        pairs = self.generated.sides[RECORDED].by_value.get(str(value), ())
        # A small number from elsewhere may be the id of another kind of thing.
        return {str(pair.new) for pair in pairs if is_unmistakable(value) or pair.origin == (self.tool, path)}


def _pairs_in(match: Match, query: Query, tolerance: Tolerance, rows: dict[Path, Json]) -> Iterator[Pair]:
    path, old, new, is_sure = match
    if isinstance(old, dict | list):
        for at, value, _ in leaves(old, path):
            yield from _pairs_in(Match(at, value, None, False), query, tolerance, rows)
    elif not is_value(old) or (old == new and is_sure):
        return
    elif is_named(path, tolerance.volatile):
        new = new if is_sure and is_value(new) else None
        yield Pair(old, new, query, place_of(path), frozenset(rows.get(path[:-1]) or ()))
        if type(old) is str and not is_time(old):
            for one, other in _parts(old, new if type(new) is str else ""):
                if one != old:
                    yield Pair(one, other, query, (*place_of(path), "$part"))
    elif type(old) is type(new) is str and is_sure:
        # A fresh login token is volatile without being declared so.
        for then, now in zip(PLACEHOLDER.finditer(old), PLACEHOLDER.finditer(new), strict=False):
            if then[0] != now[0]:
                yield Pair(then[0], now[0], query, (*place_of(path), "$part"))


def _parts(old: str, new: str) -> Iterator[tuple[str, str | None]]:
    """The generated words of a sentence, the segments of a link, and the numbers inside a word such as `ORD-17`."""
    for one, other in changed_words(old, new):
        if other is not None or not one.isalpha():
            yield one, other
        olds, news = one.split("/"), (other or "").split("/")
        if len(olds) == len(news) > 1:
            yield from ((then, now) for then, now in zip(olds, news, strict=True) if then and then != now)
        olds, news = TOKEN.findall(one), TOKEN.findall(other or "")
        if len(olds) > 1 and not is_time(one) and not _CLOCK.search(one):
            for at, token in enumerate(olds):
                counterpart = news[at] if len(news) == len(olds) else None
                if token != counterpart and (token.isdigit() or len(token) >= 16):
                    yield token, counterpart


def disagreements(query: Query, first: Json, second: Json, tolerance: Tolerance) -> list[Difference]:
    """How two answers differ, with nothing known beforehand."""
    return Generated().compare(query, first, second, tolerance)
