"""Lay two answers to one call side by side, row for row. A row is known by what it holds, never by its position."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

from replaybox._cassette.generated.shapes import DIGIT, TOKEN, is_time, is_unmistakable, is_value, place_of
from replaybox._redaction.secrets import PLACEHOLDER
from replaybox._values import Json, canonical
from replaybox._values.diff import MISSING, Path
from replaybox._values.walk import JSON_TEXT, KEY, is_named, json_in, leaves

_WITHOUT_ORDER = ("$set", "$frozenset", "$dict")
_CHUNK = re.compile(r"[^\W_](?:[^\s,;=\"'()<>\[\]{}]*[^\W_])?")
_LONGEST_REPEAT = 40


class Tolerance(NamedTuple):
    """What may differ between two answers that say the same."""

    volatile: frozenset[str] = frozenset()
    unordered: frozenset[str] = frozenset()
    incidental: tuple[str, ...] = ()

    def is_incidental(self, path: Path) -> bool:
        return "$http" in path or (len(path) > 1 and path[0] == "result" and path[1] in self.incidental)


class Known(Protocol):
    """The generated values that are already paired."""

    def has_moved(self, text: str, side: int) -> bool:
        """Whether this is a value, of the first answer (0) or the second (1), that differs in the other."""

    def counterparts(self, path: Path, value: Any) -> Collection[str]:
        """What a value at this place in the first answer is known to be in the second."""


class Match(NamedTuple):
    """Two parts in the same place: scalars, or whole parts that cannot be laid side by side."""

    path: Path
    """In the first answer."""
    old: Json
    new: Json
    is_sure: bool
    """False where nothing but their position says that the rows are one."""


class _Row(NamedTuple):
    """An item of a list, or an entry of a mapping whose keys are generated."""

    step: str | int
    value: Json
    fixed: list[tuple[Path, Any]]
    generated: list[tuple[Path, Any]]


def is_reordering(old: Json, new: Json) -> bool:
    """Whether two lists or texts have the same items or lines."""
    if type(old) is type(new) is str:
        return sorted(old.splitlines()) == sorted(new.splitlines())
    return type(old) is type(new) is list and sorted(map(canonical, old)) == sorted(map(canonical, new))


class Aligner:
    """Finds the matches between two answers."""

    def __init__(self, tolerance: Tolerance, known: Known) -> None:
        self._tolerance = tolerance
        self._known = known

    def matches(self, old: Json, new: Json, path: Path = (), is_sure: bool = True) -> Iterator[Match]:
        if is_sure and _are_columns_of_other_rows(old, new):
            # The same small ids in a column may now stand beside other cells, and so name other things.
            for match in self.matches(old, new, path, is_sure=False):
                yield match._replace(is_sure=match.old == match.new and not _is_small_id(match.old))
        elif isinstance(old, dict) and isinstance(new, dict):
            if old != new and self._is_keyed_by_ids(old, new, path):
                yield from self._rows(list(old.items()), list(new.items()), path, is_sure)
                return
            for key in old | new:
                yield from self.matches(old.get(key, MISSING), new.get(key, MISSING), (*path, key), is_sure)
        elif isinstance(old, list) and isinstance(new, list):
            if old == new or _are_cells(old, new):
                for position, (one, other) in enumerate(zip(old, new, strict=True)):
                    yield from self.matches(one, other, (*path, position), is_sure)
            elif not is_reordering(old, new):
                yield from self._rows(list(enumerate(old)), list(enumerate(new)), path, is_sure)
            elif self._is_unordered(path) or any(
                is_named(at, self._tolerance.volatile) for at, _, _ in leaves(old, path)
            ):
                yield from self.matches(old, old, path, is_sure)
            else:
                yield Match(path, old, new, is_sure)
        elif (one := json_in(old)) is not None and (other := json_in(new)) is not None:
            yield from self.matches(one, other, (*path, JSON_TEXT), is_sure)
        elif old != new and self._is_unordered(path) and is_reordering(old, new):
            yield Match(path, old, old, is_sure)
        else:
            yield Match(path, old, new, is_sure)

    def _is_unordered(self, path: Path) -> bool:
        return is_named(path, self._tolerance.unordered) or (bool(path) and path[-1] in _WITHOUT_ORDER)

    def _is_keyed_by_ids(self, old: dict[str, Json], new: dict[str, Json], path: Path) -> bool:
        volatile = self._tolerance.volatile
        if is_named(path, volatile) and old.keys() != new.keys() and len(old) == len(new):
            return True
        for key, row in old.items():
            if self._known.has_moved(key, 0):
                return True
            fields = row.items() if volatile and isinstance(row, dict) else ()
            if any(
                is_value(value) and str(value) == key and is_named((*path, name), volatile) for name, value in fields
            ):
                return True
        return False

    def _rows(self, old: list[Any], new: list[Any], path: Path, is_sure: bool) -> Iterator[Match]:
        olds, news = ([self._row(step, value, path) for step, value in side] for side in (old, new))
        pairs = self._pair(olds, news)
        paired = set(pairs.values())
        left = zip_longest(
            [at for at in range(len(olds)) if at not in pairs], [at for at in range(len(news)) if at not in paired]
        )
        for one, other in [*pairs.items(), *left]:
            if one is None:
                yield Match((*path, news[other].step), MISSING, news[other].value, is_sure)
            elif other is None:
                yield Match((*path, olds[one].step), olds[one].value, MISSING, is_sure)
            else:
                step, is_one_row = olds[one].step, is_sure and (one in pairs or len(olds) == len(news) == 1)
                if isinstance(step, str):
                    yield Match((*path, KEY + step), step, news[other].step, is_one_row)
                yield from self.matches(olds[one].value, news[other].value, (*path, step), is_one_row)

    def _row(self, step: str | int, value: Json, path: Path) -> _Row:
        row = _Row(step, value, [], [])
        found = [(at, leaf) for at, leaf, _ in leaves(value, (*path, 0))]
        for at, leaf in [((*path, KEY), step), *found] if isinstance(step, str) else found:
            is_generated = is_named(at, self._tolerance.volatile) or (type(leaf) is str and PLACEHOLDER.search(leaf))
            (row.generated if is_generated else row.fixed).append((place_of(at), leaf))
        return row

    def _pair(self, olds: list[_Row], news: list[_Row]) -> dict[int, int]:
        """Which live row each recorded one is, as far as there is evidence."""
        # A word that both sides have was not generated afresh, even in a volatile field.
        words = [_tokens([leaf for row in side for _, leaf in row.generated]) for side in (olds, news)]
        stable = {word for word in words[0] & words[1] if not DIGIT.search(word) or len(word) >= 8}
        anywhere = (words[0] | words[1]) - stable
        moved = self._known.has_moved

        # Another field may hold a row's id, as a link does, or may equal it by chance, as a quantity does.
        def own_ids(row: _Row, side: int) -> Callable[[str], bool]:
            own = _tokens([leaf for _, leaf in row.generated]) - stable
            return lambda token: token in own or moved(token, side)

        def own_long_ids(row: _Row, side: int) -> Callable[[str], bool]:
            is_id = own_ids(row, side)
            return lambda token: is_id(token) and len(token) >= 4

        def all_ids(row: _Row, side: int) -> Callable[[str], bool]:
            return lambda token: token in anywhere or moved(token, 0) or moved(token, 1)

        tried = []
        for hidden, kept in ((own_ids, stable), (own_long_ids, stable), (all_ids, stable), (all_ids, set())):
            faces = [[_face(row, hidden(row, side), kept) for row in rows] for side, rows in enumerate((olds, news))]
            if Counter(faces[0]) == Counter(faces[1]):
                groups: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
                for side in (0, 1):
                    for at, face in enumerate(faces[side]):
                        groups[face][side].append(at)
                return {a: b for group in groups.values() for a, b in self._tell_apart(*group, olds, news).items()}
            tried.append(faces)
        # The lists really differ. A row still has a counterpart if it is unique, and equal however it is read.
        unique = [_unique(faces) for faces in tried[0]]
        found = {one: unique[1][face] for face, one in unique[0].items() if face in unique[1]}
        return {one: other for one, other in found.items() if tried[1][0][one] == tried[1][1][other]}

    def _tell_apart(self, ones: list[int], others: list[int], olds: list[_Row], news: list[_Row]) -> dict[int, int]:
        """Pair rows that differ in nothing but generated values."""
        pairs = {}
        if len(ones) > 1:
            holders = defaultdict(list)
            for other in others:
                for place, value in news[other].generated + news[other].fixed:
                    holders[place, str(value)].append(other)
            for one in ones:
                ids = [(place, value) for place, value in olds[one].generated + olds[one].fixed if not is_time(value)]
                found = (holders[place, new] for place, value in ids for new in self._known.counterparts(place, value))
                if len(rows := {each[0] for each in found if len(each) == 1}) == 1:
                    pairs[rows.pop()] = one
        taken = set(pairs.values())
        ones = sorted((one for one in ones if one not in taken), key=lambda at: canonical(olds[at].value))
        others = sorted((other for other in others if other not in pairs), key=lambda at: canonical(news[at].value))
        if len(ones) == 1 or [olds[at][2:] for at in ones] == [news[at][2:] for at in others]:
            pairs.update(zip(others, ones, strict=True))
        return {one: other for other, one in pairs.items()}


def _are_cells(old: list[Json], new: list[Json]) -> bool:
    """Whether two lists are one row of a table each, in which the position is the field."""
    kinds = list(map(type, old))
    return len(set(kinds) - {type(None)}) > 1 and kinds == list(map(type, new))


def _are_columns_of_other_rows(old: Json, new: Json) -> bool:
    """Whether a table that is held as one list for each column has a column in another order than the rest."""
    if type(old) is type(new) is dict:
        sides = [(column, new.get(name)) for name, column in old.items()]
    elif type(old) is type(new) is list:
        sides = list(zip(old, new, strict=False))
    else:
        return False
    lists = [(one, other) for one, other in sides if type(one) is type(other) is list and len(one) == len(other)]
    for length in {len(one) for one, other in lists if one != other and is_reordering(one, other)}:
        olds, news = zip(*(pair for pair in lists if len(pair[0]) == length), strict=True)
        if not is_reordering(*(list(map(list, zip(*columns, strict=True))) for columns in (olds, news))):
            return True
    return False


def _is_small_id(value: Json) -> bool:
    return is_value(value) and bool(DIGIT.search(str(value))) and not is_unmistakable(value)


def _tokens(values: list[Any]) -> set[str]:
    return {token for value in values if is_value(value) and not is_time(value) for token in TOKEN.findall(str(value))}


def _face(row: _Row, is_hidden: Callable[[str], bool], stable: set[str]) -> str:
    """What tells a row from its neighbours, in a form that does not depend on its generated values."""
    parts = [(place, sorted(_tokens([value]) & stable)) for place, value in row.generated]
    for place, value in row.fixed:
        tokens = [] if is_hidden(str(value)) else TOKEN.findall(str(value))
        parts.append((place, [token for token in tokens if not is_hidden(token)]))
    return repr(sorted(repr(part) for part in parts if part[1]))


def _unique(faces: list[str]) -> dict[str, int]:
    counts = Counter(faces)
    return {face: at for at, face in enumerate(faces) if counts[face] == 1}


def changed_words(old: str, new: str) -> Iterator[tuple[str, str | None]]:
    """Each word of a volatile text that is generated, with the one that stands for it in the other text, or None.

    Words are paired where the text around them tells them apart, whatever the order of the lines.
    """
    if old == new:
        return
    shared = set(_CHUNK.findall(old)) & set(_CHUNK.findall(new))
    # A short number may be in both texts and still name another thing in each.
    stable = {word for word in shared if not DIGIT.search(word) or is_unmistakable(word)}

    def outline(line: str) -> list[str]:
        return [word if word in stable else "?" * (1 + (":" in word)) for word in _CHUNK.findall(line)]

    for arrange in (list, lambda lines: sorted(lines, key=outline)):
        texts = ["\n".join(arrange(text.splitlines())) for text in (old, new)]
        if (shape := outline(texts[0])) == outline(texts[1]):
            repeated = _repeated(shape)
            pairs = list(zip(_CHUNK.findall(texts[0]), _CHUNK.findall(texts[1]), strict=True))
            for at, (one, other) in enumerate(pairs):
                if one not in stable:
                    is_told = at not in repeated or all(pairs[each][0] == pairs[each][1] for each in repeated[at])
                    yield one, other if is_told else None
            return
    yield from ((word, None) for word in _CHUNK.findall(old) if word not in stable)


def _repeated(shape: Sequence[str]) -> dict[int, range]:
    """The positions in stretches that follow their own copy, and so could have changed places with it."""
    found = {}
    for length in range(1, min(len(shape) // 2, _LONGEST_REPEAT) + 1):
        run = 0
        for at in range(length, len(shape)):
            run = run + 1 if shape[at] == shape[at - length] else 0
            if run >= length:
                stretch = range(at - 2 * length + 1, at + 1)
                found.update(dict.fromkeys(stretch, stretch))
    return found
