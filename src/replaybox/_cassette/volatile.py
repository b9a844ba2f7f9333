"""Compare answers whose generated values differ, and translate between recorded values and live ones. Pure."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from replaybox._cassette.generated import (
    ID_WORDS,
    MEASURES,
    PARTS,
    TIME_WORDS,
    field_names,
    is_time,
    is_unmistakable,
    is_value,
    names_a_thing,
    nouns_around,
    role_of,
    subject_of,
)
from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query
from replaybox._redaction.secrets import PLACEHOLDER
from replaybox._values import Json, essence
from replaybox._values.diff import Path, differences
from replaybox._values.walk import Fields, is_named, leaves, rewrite, whole, words

_TOKEN = re.compile(r"[^\W_]+")

_WORD = re.compile(r"[\w-]+")
_FEWEST_TELLING_DIGITS = 3

Difference = tuple[Path, Any, Any]
_Record = tuple[str, Json]
"""An item of a list, or a mapping's value with the key that it is filed under."""
_Alias = tuple[str, str, frozenset[str]]
"""A volatile field, another name under which its values have been seen, and what that name was about there."""


class Ambiguous(Exception):
    """A value may or may not be a generated one."""


class Clash(Ambiguous):
    """The backend used, for something else, a generated value that the trial already knows."""


class _Pair(NamedTuple):
    field: str
    entity: frozenset[str]
    """Words for what the value identifies: `ticket`, for the `id` that `create_ticket` returned."""
    old: Any
    new: Any


def disagreements(recorded: Json, live: Json, volatile: Collection[str], about: str = "") -> list[Difference]:
    return Translation().reconcile(recorded, live, volatile, about)


class Translation:
    """What one trial has learned of the backend's generated values since `setup`."""

    def __init__(self) -> None:
        aliases: set[_Alias] = set()
        self._to_live = _Table(aliases)
        self._to_recorded = _Table(aliases)

    @property
    def is_needed(self) -> bool:
        return bool(self._to_live.pairs)

    def reconcile(self, recorded: Json, live: Json, volatile: Collection[str], about: str) -> list[Difference]:
        """Learn from two answers to one call, and return the differences that volatility does not explain."""
        if not self.is_needed and to_json(recorded) == to_json(live):
            return []
        self._learn(recorded, live, volatile, about, ())
        if self.is_needed:
            live = rewrite(live, partial(self._to_recorded.attempt, about=about))
        return [
            (path, old, new)
            for path, old, new in differences(essence(recorded), essence(live))
            if not is_named(field_names(path), volatile) and not self._to_live.explains(path, old, new, about)
        ]

    def to_live(self, data: Json, about: str) -> Json:
        if not self.is_needed:
            return data
        return rewrite(data, partial(self._to_live.translate, about=about))

    def subject_of_answer(self, query: Query) -> str:
        """A call that names nothing but a ticket, by its id or its address, answers with it under plain `id`."""
        subject = subject_of(query)
        live = self.to_live(query.args, subject)
        if not self.is_needed or names_a_thing(query):
            return subject
        ids = (str(value).rpartition("/")[2] for name, value in query.args.items() if live.get(name) != value)
        pairs = (pair for id in ids for pair in self._to_live.pairs.get(id, ()))
        return " ".join([subject, *(noun for pair in pairs for noun in pair.entity)])

    def to_recorded(self, data: Json, about: str) -> Json:
        def translate(fields: Fields, value: Any, holder: Json) -> Json:
            translated = self._to_recorded.translate(fields, value, holder, about)
            known = self._to_live.pairs.get(str(value), ()) if translated is value and is_value(value) else ()
            role = role_of(fields, value, holder) if known else fields
            if any(not is_time(pair.field, value) and self._to_live.fits(pair, role, about) for pair in known):
                raise Clash(f"the backend now gives {value!r} to something else, in `{'.'.join(fields)}`")
            return translated

        return rewrite(data, translate) if self.is_needed else data

    def _learn(self, recorded: Json, live: Json, volatile: Collection[str], about: str, fields: Fields) -> None:
        if recorded == live:
            return
        if isinstance(recorded, dict) and isinstance(live, dict):
            for key in recorded.keys() & live.keys():
                self._learn(recorded[key], live[key], volatile, about, fields if key[:1] == "$" else (*fields, key))
            # Records filed under their own generated ids.
            gone = [(key, value) for key, value in recorded.items() if key not in live]
            added = [(key, value) for key, value in live.items() if key not in recorded]
            for (old_key, old), (new_key, new) in self._counterparts(gone, added, volatile, fields):
                self._learn(old, new, volatile, about, fields)
                self._to_live.explains(fields, old_key, new_key, about)
        elif isinstance(recorded, list) and isinstance(live, list):
            olds, news = ([("", item) for item in side] for side in (recorded, live))
            for (_, old), (_, new) in self._counterparts(olds, news, volatile, fields):
                self._learn(old, new, volatile, about, fields)
        elif is_value(recorded) and is_value(live):
            if is_named(fields, volatile):
                for old, new in _generated_parts(fields[-1], recorded, live):
                    self._pair(_Pair(fields[-1], _entity(fields, about), old, new))
            elif isinstance(recorded, str) and isinstance(live, str):
                # A fresh login token is volatile without being declared so.
                for old, new in zip(PLACEHOLDER.finditer(recorded), PLACEHOLDER.finditer(live), strict=False):
                    if old[0] != new[0]:
                        self._pair(_Pair("secret", frozenset(), old[0], new[0]))

    def _counterparts(
        self, recorded: list[_Record], live: list[_Record], volatile: Collection[str], fields: Fields
    ) -> Iterator[tuple[_Record, _Record]]:
        """Which record is which. A backend that sorts them by a random id gives them in a new order each time."""
        if len(recorded) != len(live):
            return
        order: list[Sequence[int]] = [range(len(live))] * 2
        if volatile and len(live) > 1:
            sides = (recorded, self._to_live, "old"), (live, self._to_recorded, "new")
            faces = [[table.face(each, name, volatile, fields) for each in side] for side, table, name in sides]
            if sorted(faces[0]) == sorted(faces[1]):
                order = [sorted(range(len(side)), key=side.__getitem__) for side in faces]
        yield from ((recorded[old], live[new]) for old, new in zip(*order, strict=True))

    def _pair(self, pair: _Pair) -> None:
        self._to_live.add(pair)
        self._to_recorded.add(pair._replace(old=pair.new, new=pair.old))


class _Table:
    """Translates in one direction."""

    def __init__(self, aliases: set[_Alias]) -> None:
        self.pairs: dict[str, list[_Pair]] = {}
        self._by_token: dict[str, set[str]] = {}
        self._aliases = aliases

    def add(self, pair: _Pair) -> None:
        pairs = self.pairs.setdefault(str(pair.old), [])
        if pair not in pairs:
            pairs.append(pair)
        if tokens := _TOKEN.findall(str(pair.old)):
            rarest = min(tokens, key=lambda token: len(self._by_token.get(token, ())))
            self._by_token.setdefault(rarest, set()).add(str(pair.old))

    def face(self, record: _Record, known_as: str, volatile: Collection[str], fields: Fields) -> str:
        """What tells a record from its neighbours: its ids that are already paired, and what is not generated."""
        found = [(names, value) for names, value, _ in leaves(record[1], fields)]
        own = [(names, str(value)) for names, value in found if is_named(names, volatile)]
        ids = [record[0], *(value for names, value in own if not is_time(names[-1], value))]
        known = [str(getattr(self.pairs[id][0], known_as)) if id in self.pairs else "" for id in ids]
        fixed = (str(value) for names, value in found if not is_named(names, volatile))
        marks = list(filter(is_unmistakable, ids))  # Another field may hold them too, as a link does.
        return repr([known, [text for text in fixed if not (text in self.pairs or any(id in text for id in marks))]])

    def attempt(self, fields: Fields, value: Any, holder: Json, about: str) -> Any:
        try:
            return self.translate(fields, value, holder, about)
        except Ambiguous:
            return value

    def explains(self, path: Path, old: Any, new: Any, about: str) -> bool:
        """Whether two scalars differ only as known pairs do. With both in hand, nothing is a guess."""
        if not (is_value(old) and is_value(new)):
            return False
        if type(old) is type(new) and (pairs := [p for p in self.pairs.get(str(old), ()) if str(p.new) == str(new)]):
            fields = field_names(path)
            name = "".join(fields[-1:])
            if words(name) & MEASURES and not words(name) & ID_WORDS:
                return False
            if words(name) - PARTS:  # One bare `result` that was an id says nothing of the next.
                self._aliases.update((pair.field, name, _entity(fields, about)) for pair in pairs)
            return True
        return isinstance(old, str) and new == self._substitute(old, lambda _, pairs: pairs[:1])

    def translate(self, fields: Fields, value: Any, holder: Json, about: str) -> Any:
        if not is_value(value):
            return value
        if pairs := self.pairs.get(str(value)):
            role = role_of(fields, value, holder)
            verdicts = [(pair, self.fits(pair, role, about)) for pair in pairs]
            if new := _only([pair for pair, fits in verdicts if fits], value):
                return str(new.new) if isinstance(value, str) else new.new
            if doubtful := [pair for pair, fits in verdicts if fits is None]:
                raise Ambiguous(
                    f"{value!r} in `{'.'.join(fields)}` may or may not be the generated {doubtful[0].field}"
                )
            return value
        return self._substitute(value, _fitting_in_text) if isinstance(value, str) else value

    def fits(self, pair: _Pair, fields: Fields, about: str) -> bool | None:
        """Whether a field that holds the pair's value means it. None where there is no telling."""
        name = fields[-1] if fields else ""
        named, subject = words(name), words(name) - ID_WORDS - PARTS
        if is_unmistakable(pair.old) or (pair.field, name, _entity(fields, about)) in self._aliases:
            return True
        if named == words(pair.field) and subject:
            return True
        if words(pair.field) & (MEASURES | TIME_WORDS) or (subject & MEASURES and not named & ID_WORDS):
            return False
        if name in {f"{noun[0]}id" for noun in pair.entity}:
            named = words("id")  # `get_ticket(tid)`
        elif subject:
            return True if subject <= pair.entity else None
        around = nouns_around(fields[:-1], about)
        return True if named & ID_WORDS and (around & pair.entity or around == pair.entity) else None

    def _substitute(self, text: str, fitting: Any) -> str:
        olds = {old for token in set(_TOKEN.findall(text)) for old in self._by_token.get(token, ()) if old in text}

        def swap(match: re.Match[str]) -> str:
            pair = _only(fitting(match, self.pairs[match[0]]), match[0])
            return str(pair.new) if pair else match[0]

        swapped = re.sub("|".join(map(whole, sorted(olds, key=len, reverse=True))), swap, text) if olds else text
        return text if swapped == text else swapped


def _entity(fields: Fields, about: str) -> frozenset[str]:
    """The kind of thing that a field identifies: from its own name, or for a plain `id` from what is around it."""
    return words("".join(fields[-1:])) - ID_WORDS - PARTS or nouns_around(fields[:-1], about)


def _fitting_in_text(match: re.Match[str], pairs: list[_Pair]) -> list[_Pair]:
    if is_unmistakable(pairs[0].old):
        return pairs
    # A small number in text is an id only where the text says so: "/tickets/1", "ticket #1", "?ticket_id=1".
    before, after = match.string[max(0, match.start() - 60) : match.start()], match.string[match.end() :][:30]
    if re.search(r"(\d[.,:-]|[$€£])$", before) or re.match(r"[.,:-]\d|%", after):
        return []  # Part of a sum, a date or a time.
    lead = re.search(r"([A-Za-z_]*?)([/=#:_ ]{1,3}|(?: in)? ?\()$", before)
    named = words(lead[1]) if lead else frozenset()
    is_telling = len(match[0]) >= _FEWEST_TELLING_DIGITS
    if found := [pair for pair in pairs if named and _is_label_of(pair, named, None if is_telling else before)]:
        return found
    if named & MEASURES or words("".join(_WORD.findall(after)[:1])) & MEASURES:
        return []
    if named & ID_WORDS or (lead and lead[2].strip(": _(")) or is_telling:
        raise Ambiguous(f"{match[0]} in {match.string!r:.200} may or may not be the generated {pairs[0].field}")
    return []


def _is_label_of(pair: _Pair, named: frozenset[str], before: str | None) -> bool:
    """`ticket` is, and so is a plain `id` if the text `before` it speaks of tickets."""
    if named & pair.entity:
        return True
    is_about = before is None or named - ID_WORDS or not pair.entity or pair.entity & words(before)
    return named == words(pair.field) and bool(is_about)


def _generated_parts(field: str, old: Any, new: Any) -> list[tuple[Any, Any]]:
    """Two volatile values, and the ids inside them if they are sentences such as "Created ticket 7f3a"."""
    is_text = isinstance(old, str) and isinstance(new, str) and " " in old and not is_time(field, old)
    if not is_text or _WORD.sub("", old) != _WORD.sub("", new):
        return [(old, new)]
    inside = zip(_WORD.findall(old), _WORD.findall(new), strict=False)
    return [(old, new), *((one, other) for one, other in inside if one != other and is_unmistakable(one))]


def _only(pairs: list[_Pair], value: Any) -> _Pair | None:
    if len({str(pair.new) for pair in pairs}) > 1 and not is_time(pairs[0].field, value):
        raise Ambiguous(f"{value!r} stands for more than one generated {pairs[0].field}")
    return pairs[0] if pairs else None
