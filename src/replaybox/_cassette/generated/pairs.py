"""Hold the pairs of recorded and live values, and find where a value mentions one."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from replaybox._cassette.generated.shapes import TOKEN, is_long_id, is_time, is_unmistakable, squashed, whole
from replaybox._cassette.rules import Query
from replaybox._values.diff import Path
from replaybox._values.walk import field_names, is_named, last_name

RECORDED, LIVE = 0, 1
_SHORTEST_FRAGMENT = 4
_TAIL = 12
"""A token is looked up by its last characters, since the first of a long id may end a longer word."""
_WORD = re.compile(r"[^\W_](?:[\w-]*[^\W_])?")


class Pair(NamedTuple):
    """One generated value, as it was recorded and as it is today."""

    old: Any
    new: Any
    """None if the backend has not shown what became of it."""
    query: Query
    """The call whose answer showed it."""
    place: Path
    beside: frozenset[str] = frozenset()
    """The other fields of its row."""

    @property
    def name(self) -> str:
        return "" if self.place[-1:] == ("$part",) else last_name(self.place)

    @property
    def origin(self) -> tuple[str, Path]:
        return self.query.tool, self.place

    @property
    def label(self) -> str:
        """Its origin as the `ids` option names it."""
        fields = field_names(self.place)
        return ".".join((self.query.tool, fields[-1]) if self.query.tool else fields[-2:])

    def is_from(self, label: str) -> bool:
        """Whether a label names its field or one around that, with or without the tool."""
        return label == self.label or is_named(self.place, {label, label.removeprefix(f"{self.query.tool}.")})


class Mention(NamedTuple):
    """A stretch of a value that is, or may be, a generated value that has changed."""

    start: int
    end: int
    pairs: list[Pair]
    is_fragment: bool = False
    """Whether it has only the start or the end of the value, or spells it otherwise."""


class Pairs:
    """The pairs, by their recorded value or by their live one."""

    def __init__(self, side: int) -> None:
        self.by_value: dict[str, list[Pair]] = {}
        self.moved: set[str] = set()
        self._side = side
        self._by_token: dict[str, set[str]] = defaultdict(set)
        self._by_edge: dict[str, set[str]] = defaultdict(set)

    def add(self, pair: Pair) -> bool:
        """Returns whether it is new."""
        text = str(pair[self._side])
        pairs = self.by_value.setdefault(text, [])
        if any((each.old, each.new, each.origin) == (pair.old, pair.new, pair.origin) for each in pairs):
            return False
        pairs.append(pair)
        if pair.old != pair.new and text not in self.moved:
            self.moved.add(text)
            tokens = [token[-_TAIL:] for token in TOKEN.findall(text)]
            if tokens[1:] and len(tokens[0]) < _TAIL and is_long_id(text):
                del tokens[0]
            if tokens:
                self._by_token[min(tokens, key=lambda token: len(self._by_token.get(token, ())))].add(text)
            # Everything that the backend makes today shares the start of today's times.
            is_just_time = is_time(pair.old) and (self._side == LIVE or type(pair.old) is float)
            if is_unmistakable(text) and not (text.isdigit() or " " in text or is_just_time):
                for edge in _edges(squashed(text)):
                    self._by_edge[edge].add(text)
        return True

    def mentions(self, text: str) -> Iterator[Mention]:
        if text in self.moved:
            yield Mention(0, len(text), self.by_value[text])
            return
        tokens = {token[-_TAIL:] for token in TOKEN.findall(text)}
        inside = {each for token in tokens for each in self._by_token.get(token, ()) if each in text}
        position = 0
        if inside:
            for found in re.finditer("|".join(map(_pattern, sorted(inside, key=len, reverse=True))), text):
                yield from self._fragments(text, position, found.start())
                yield Mention(*found.span(), self.by_value[found[0]])
                position = found.end()
        yield from self._fragments(text, position, len(text))

    def _fragments(self, text: str, start: int, end: int) -> Iterator[Mention]:
        if not self._by_edge:
            return
        for word in _WORD.finditer(text, start, end):
            if len(part := squashed(word[0])) < _SHORTEST_FRAGMENT or word[0] in self.by_value:
                continue
            values = {value for edge in _edges(part) for value in self._by_edge.get(edge, ()) if _is_edge(part, value)}
            # A prefix such as `ticket_` is in the recorded value and in the live one alike.
            pairs = [pair for value in values for pair in self.by_value[value] if not _is_shared(part, pair)]
            if pairs:
                yield Mention(*word.span(), pairs, is_fragment=True)


def _pattern(value: str) -> str:
    """A long id may end a longer word, and a relative link may follow its host."""
    return rf"{re.escape(value)}(?![^\W_])" if is_long_id(value) or value[:1] == "/" else whole(value)


def _edges(text: str) -> tuple[str, str]:
    return text[:_SHORTEST_FRAGMENT], text[-_SHORTEST_FRAGMENT:]


def _is_edge(part: str, value: str) -> bool:
    plain = squashed(value)
    return plain.startswith(part) or (plain.endswith(part) and not is_time(value))


def _is_shared(part: str, pair: Pair) -> bool:
    if pair.new is None:
        return part.isalpha()
    return _is_edge(part, str(pair.old)) and _is_edge(part, str(pair.new))
