"""Put this trial's ignored values where a recorded answer echoes those of the recording. Pure."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query
from replaybox._values import Json, canonical
from replaybox._values.walk import Fields, leaves, rewrite, whole, words

_WORD = re.compile(r"[^\W_]+")
_LABEL = re.compile(r"""(\w+)(["']?\s?[:=]\s?["']?)$""")
_OWN_LABELS = words("status state result")
_MOST_SIGNS = 32
"""With more, searching for each in turn would make a call's cost grow with the number of writes."""


class AmbiguousEcho(Exception):
    """Two ignored arguments shared a value in the recording but not in this trial."""


class Rewording(NamedTuple):
    query: Query
    name: str
    old: Json
    new: Json


class Existing:
    """Text that was in the world before any ignored value was, and so is no echo."""

    def __init__(self, answers: Iterable[Json]) -> None:
        self._holders: dict[tuple[str, str], list[Json]] = {}
        for data in answers:
            for fields, value, holder in leaves(data):
                if isinstance(value, str):
                    self._holders.setdefault((fields[-1] if fields else "", value), []).append(holder)

    def holders(self, name: str, text: str) -> list[Json]:
        return self._holders.get((name, text), [])


class Glossary:
    """The ignored values of a trial's writes, findable at a cost that does not grow with their number."""

    def __init__(self, existing: Callable[[], Existing]) -> None:
        self._existing = existing
        self._by_word: dict[str, dict[tuple[Any, ...], Rewording]] = {}
        self._by_value: dict[bytes, dict[tuple[Any, ...], Rewording]] = {}
        self._matched: set[tuple[str, str]] = set()
        self._signs: set[bytes] = set()

    def add(self, recorded: Query, actual: Query) -> None:
        self._matched.update(_matched_text(actual))
        rewordings = _rewordings(recorded, actual)
        self._signs |= _signs(rewordings)
        for rewording in rewordings:
            old = canonical(rewording.old)
            label = (actual.tool, rewording.name, actual.scopes, old, canonical(rewording.new))
            known = old in self._by_value
            self._by_value.setdefault(old, {})[label] = rewording
            if not known and isinstance(rewording.old, str) and (found := _WORD.findall(rewording.old)):
                rarest = min(found, key=lambda word: len(self._by_word.get(word, ())))
                self._by_word.setdefault(rarest, {})[label] = rewording

    def retell(self, data: Json, own: tuple[Query, Query] | None) -> Json:
        """`data` in this trial's words. `own` is the recorded and the actual call, or None for a snapshot."""
        mine = _rewordings(*own) if own else []
        signs = self._signs | _signs(mine) if len(self._signs) <= _MOST_SIGNS else None

        def is_free_of_echoes(part: Json) -> bool:
            return signs is not None and not any(map(to_json(part).__contains__, signs))

        if is_free_of_echoes(data):
            return data
        matched = set(_matched_text(own[1])) if own else set()

        def choose(old: Json, fields: Fields, *, is_set_off: bool = False) -> Rewording | None:
            text = canonical(old)
            found = [rewording for rewording in mine if canonical(rewording.old) == text] + [
                rewording
                for rewording in self._by_value.get(text, {}).values()
                if own is None or rewording.query.overlaps(own[1])
            ]
            if not (is_set_off or _is_distinctive(old)):
                found = [rewording for rewording in found if _same_name(rewording, fields)]
            return _most_fitting(found, fields, mine)

        def replace_whole(data: Json, fields: Fields) -> Json:
            if isinstance(data, dict):
                return {key: replace_field(value, (*fields, key)) for key, value in data.items()}
            if not isinstance(data, list):
                return data
            return [_Final(value) if is_free_of_echoes(value) else replace_whole(value, fields) for value in data]

        def replace_field(value: Json, fields: Fields) -> Json:
            if not isinstance(value, dict | list):
                return value
            if is_free_of_echoes(value):
                return _Final(value)
            return _Final(rewording.new) if (rewording := choose(value, fields)) else replace_whole(value, fields)

        def replace(fields: Fields, value: Any, holder: Json) -> Json:
            if isinstance(value, _Final):
                return value.data
            is_key = holder is value
            rewording = None if is_key and not _is_distinctive(value) else choose(value, fields)
            if not isinstance(value, str):
                return rewording.new if rewording else value
            name = fields[-1] if fields else ""
            inside = [] if rewording else self._inside(value, mine)
            if not (rewording or inside) or (name, value) in matched or (name, value) in self._matched:
                return value
            holders = self._existing().holders(name, value)
            is_own_field = rewording and _same_name(rewording, fields) and (rewording in mine or holder not in holders)
            if holders and not is_own_field:
                return value
            if rewording:
                return rewording.new

            def reword(match: re.Match[str]) -> str:
                label, is_set_off = _introduction(match)
                found = choose(match[0], fields if _is_distinctive(match[0]) else (label,), is_set_off=is_set_off)
                return str(found.new) if found else match[0]

            return re.sub("|".join(map(whole, sorted(inside, key=len, reverse=True))), reword, value)

        return rewrite(replace_whole(data, ()), replace)

    def _inside(self, text: str, mine: list[Rewording]) -> list[str]:
        nearby = [found for word in set(_WORD.findall(text)) for found in self._by_word.get(word, {}).values()]
        return [each.old for each in (*mine, *nearby) if each.old and isinstance(each.old, str) and each.old in text]


class _Final:
    """A part that is not to be searched for echoes: it is a replacement, or it has none."""

    __slots__ = ("data",)

    def __init__(self, data: Json) -> None:
        self.data = data

    def __eq__(self, other: object) -> bool:
        return bool(self.data == other)


def _rewordings(recorded: Query, actual: Query) -> list[Rewording]:
    return [
        Rewording(actual, name.rpartition(".")[2], old, actual.free.get(name)) for name, old in recorded.free.items()
    ]


def _signs(rewordings: list[Rewording]) -> set[bytes]:
    """For each value that has changed, something that any JSON text which echoes it must contain."""
    changed = (each.old for each in rewordings if canonical(each.old) != canonical(each.new))
    return {to_json(old)[1:-1] if isinstance(old, str) else b"null" if old is None else b"" for old in changed}


def _matched_text(query: Query) -> list[tuple[str, str]]:
    return [(fields[-1], value) for fields, value, _ in leaves(query.matched) if isinstance(value, str) and fields]


def _is_distinctive(value: Json) -> bool:
    """Whether text is unlikely to turn up by chance: a phrase or a token, not one short word."""
    return isinstance(value, str) and (len(value) >= 16 or (len(value) >= 5 and not value.isalpha()))


def _introduction(match: re.Match[str]) -> tuple[str, bool]:
    """The label before a word in text, as in `reason=late`, and whether it ends a sentence such as "Refunded: late"."""
    lead = _LABEL.search(match.string[max(0, match.start() - 80) : match.start()])
    if lead is None:
        return "", False
    is_last = match.string[match.end() : match.end() + 3] in ("", ".")
    return lead[1], is_last and lead[2] == ": " and words(lead[1]).isdisjoint(_OWN_LABELS)


def _same_name(rewording: Rewording, fields: Fields) -> bool:
    # `reason` is echoed as `reason`, `reasons` or `refund_reason`.
    return bool(fields) and (fields[-1] == rewording.name or frozenset() < words(rewording.name) <= words(fields[-1]))


def _most_fitting(found: list[Rewording], fields: Fields, mine: list[Rewording]) -> Rewording | None:
    tests: list[Callable[[Rewording], object]] = [
        lambda rewording: _same_name(rewording, fields),
        lambda rewording: words(rewording.query.tool) & words(" ".join(fields)),
        mine.__contains__,
    ]
    for test in tests:
        if len(found) > 1:
            found = list(filter(test, found)) or found
    if len({canonical(rewording.new) for rewording in found}) > 1:
        raise AmbiguousEcho(" and ".join(sorted({f"`{each.name}` of {each.query.tool}" for each in found})))
    return found[0] if found else None
