"""Compare answers whose generated values differ, and translate between recorded values and live ones. Pure."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from replaybox._cassette.codec import Json, essence
from replaybox._cassette.diff import Path, differences
from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query
from replaybox._cassette.secrets import PLACEHOLDER
from replaybox._cassette.walk import Fields, is_named, leaves, rewrite, whole, words

_ID_WORDS = words("id uuid guid pk key ref reference number no num code handle token")
_VERBS = words("create add new make open start insert post put patch get read fetch list update set delete by http")
_PARTS = words("result yields error snapshot json body data args value url path")
_MEASURES = words(
    "age amount balance capacity cent cost count day depth discount duration fee height hour length level limit max "
    "min minute month n offset page percent position price priority qty quantity rank rate rating score seat second "
    "size star status stock sum tax timeout total unit version week weight width year"
)
_TIME_WORDS = words("at time timestamp date ts created updated expires")
_TIME_TEXT = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:|$)")
_GENERATED_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w-]+")
_TOKEN = re.compile(r"[^\W_]+")

Difference = tuple[Path, Any, Any]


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


def subject_of(query: Query) -> str:
    """Words for what a call is about: its tool's name, or for a request the last noun in its path."""
    url = query.args.get("url")
    if " " in query.tool and isinstance(url, str):
        segments = url.partition("?")[0].split("/")[3:]
        return next((segment for segment in reversed(segments) if re.fullmatch(r"[A-Za-z_-]{3,}", segment)), "")
    return query.tool


def disagreements(recorded: Json, live: Json, volatile: Collection[str], about: str = "") -> list[Difference]:
    return Translation().reconcile(recorded, live, volatile, about)


def generated_ids(data: Json, volatile: Collection[str], about: str) -> Iterator[tuple[str, Any]]:
    """The ids in volatile fields, each with a label that ids of the same kind of thing share."""
    for fields, value, _ in leaves(data):
        if _is_value(value) and is_named(fields, volatile) and not _is_time(fields[-1], value):
            is_id = words(fields[-1]) & _ID_WORDS or isinstance(value, str)
            if is_id and not isinstance(value, float):
                yield (fields[-1] if words(fields[-1]) - _ID_WORDS else f"{fields[-1]} from {about}"), value


def looks_generated(path: Path, old: Any, new: Any) -> bool:
    """Whether two values look like ids or times, though nobody has declared their field volatile."""
    name = "".join(_field_names(path)[-1:])
    is_token = all(isinstance(value, str) and _GENERATED_TOKEN.fullmatch(value) for value in (old, new))
    return _is_value(old) and _is_value(new) and bool(words(name) & _ID_WORDS or _is_time(name, old) or is_token)


class Translation:
    """What one trial has learned of the backend's generated values since `setup`."""

    def __init__(self) -> None:
        self._to_live = _Table()
        self._to_recorded = _Table()

    def reconcile(self, recorded: Json, live: Json, volatile: Collection[str], about: str) -> list[Difference]:
        """Learn from two answers to one call, and return the differences that volatility does not explain."""
        if not self._to_recorded.pairs and to_json(recorded) == to_json(live):
            return []
        self._learn(recorded, live, volatile, about, ())
        if self._to_recorded.pairs:
            live = rewrite(live, lambda fields, value, _: self._to_recorded.attempt(fields, value, about))
        return [
            (path, old, new)
            for path, old, new in differences(essence(recorded), essence(live))
            if not is_named(_field_names(path), volatile) and not self._to_live.explains(path, old, new)
        ]

    def to_live(self, data: Json, about: str) -> Json:
        if not self._to_live.pairs:
            return data
        return rewrite(data, lambda fields, value, _: self._to_live.translate(fields, value, about))

    def subject_of_answer(self, query: Query) -> str:
        """A call that names a ticket by `ticket_id` is likely to answer with that ticket, under plain `id`."""
        subject = subject_of(query)
        live = self.to_live(query.args, subject)
        return " ".join([subject, *(name for name, value in query.args.items() if live.get(name) != value)])

    def to_recorded(self, data: Json, about: str) -> Json:
        def translate(fields: Fields, value: Any, _: Json) -> Json:
            translated = self._to_recorded.translate(fields, value, about)
            known = self._to_live.pairs.get(str(value), ()) if translated is value and _is_value(value) else ()
            if any(not _is_time(pair.field, value) and self._to_live.fits(pair, fields, about) for pair in known):
                raise Clash(f"the backend now gives {value!r} to something else, in `{'.'.join(fields)}`")
            return translated

        return rewrite(data, translate) if self._to_recorded.pairs else data

    def _learn(self, recorded: Json, live: Json, volatile: Collection[str], about: str, fields: Fields) -> None:
        if isinstance(recorded, dict) and isinstance(live, dict):
            for key in recorded.keys() & live.keys():
                self._learn(recorded[key], live[key], volatile, about, fields if key[:1] == "$" else (*fields, key))
            # Records filed under their own generated ids.
            gone, added = [key for key in recorded if key not in live], [key for key in live if key not in recorded]
            if len(gone) == len(added):
                for old, new in zip(gone, added, strict=True):
                    self._learn(recorded[old], live[new], volatile, about, fields)
        elif isinstance(recorded, list) and isinstance(live, list):
            if len(recorded) == len(live):
                for old, new in zip(recorded, live, strict=True):
                    self._learn(old, new, volatile, about, fields)
        elif recorded != live and _is_value(recorded) and _is_value(live):
            if is_named(fields, volatile):
                entity = words(fields[-1]) - _ID_WORDS or _context(fields[:-1], about)
                self._pair(_Pair(fields[-1], entity, recorded, live))
            elif isinstance(recorded, str) and isinstance(live, str):
                # A fresh login token is volatile without being declared so.
                for old, new in zip(PLACEHOLDER.finditer(recorded), PLACEHOLDER.finditer(live), strict=False):
                    if old[0] != new[0]:
                        self._pair(_Pair("secret", frozenset(), old[0], new[0]))

    def _pair(self, pair: _Pair) -> None:
        self._to_live.add(pair)
        self._to_recorded.add(pair._replace(old=pair.new, new=pair.old))


class _Table:
    """Translates in one direction."""

    def __init__(self) -> None:
        self.pairs: dict[str, list[_Pair]] = {}
        self._by_token: dict[str, set[str]] = {}
        self._aliases: set[tuple[str, str]] = set()

    def add(self, pair: _Pair) -> None:
        pairs = self.pairs.setdefault(str(pair.old), [])
        if pair not in pairs:
            pairs.append(pair)
        if tokens := _TOKEN.findall(str(pair.old)):
            rarest = min(tokens, key=lambda token: len(self._by_token.get(token, ())))
            self._by_token.setdefault(rarest, set()).add(str(pair.old))

    def attempt(self, fields: Fields, value: Any, about: str) -> Any:
        try:
            return self.translate(fields, value, about)
        except Ambiguous:
            return value

    def explains(self, path: Path, old: Any, new: Any) -> bool:
        """Whether two scalars differ only as known pairs do. With both in hand, nothing is a guess."""
        if not (_is_value(old) and _is_value(new)):
            return False
        if type(old) is type(new) and (pairs := [p for p in self.pairs.get(str(old), ()) if str(p.new) == str(new)]):
            name = "".join(_field_names(path)[-1:])
            if words(name) & _MEASURES and not words(name) & _ID_WORDS:
                return False
            self._aliases.update((pair.field, name) for pair in pairs)
            return True
        return isinstance(old, str) and new == self._substitute(old, lambda _, pairs: pairs[:1])

    def translate(self, fields: Fields, value: Any, about: str) -> Any:
        if not _is_value(value):
            return value
        if pairs := self.pairs.get(str(value)):
            verdicts = [(pair, self.fits(pair, fields, about)) for pair in pairs]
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
        named, subject = words(name), words(name) - _ID_WORDS - _PARTS
        if _is_distinctive(pair.old) or (pair.field, name) in self._aliases:
            return True
        if named == words(pair.field) and subject:
            return True
        if words(pair.field) & (_MEASURES | _TIME_WORDS) or (subject & _MEASURES and not named & _ID_WORDS):
            return False
        if subject:
            return True if subject <= pair.entity else None
        around = _context(fields[:-1], about)
        return True if named & _ID_WORDS and (around & pair.entity or not (around and pair.entity)) else None

    def _substitute(self, text: str, fitting: Any) -> str:
        olds = {old for token in set(_TOKEN.findall(text)) for old in self._by_token.get(token, ()) if old in text}

        def swap(match: re.Match[str]) -> str:
            pair = _only(fitting(match, self.pairs[match[0]]), match[0])
            return str(pair.new) if pair else match[0]

        swapped = re.sub("|".join(map(whole, sorted(olds, key=len, reverse=True))), swap, text) if olds else text
        return text if swapped == text else swapped


def _fitting_in_text(match: re.Match[str], pairs: list[_Pair]) -> list[_Pair]:
    if _is_distinctive(pairs[0].old):
        return pairs
    # A small number in text is an id only where the text says so: "/tickets/1", "ticket #1", "?ticket_id=1".
    lead = re.search(r"([A-Za-z_]*)([/=#: ]{1,3})$", match.string[max(0, match.start() - 60) : match.start()])
    if not lead or re.match(r"[.,:-]\d", match.string[match.end() : match.end() + 2]):
        return []
    named = words(lead[1])
    found = [pair for pair in pairs if named & pair.entity or named == words(pair.field)]
    if not found and not named & _MEASURES and (lead[2].strip(": ") or named & _ID_WORDS):
        raise Ambiguous(f"{match[0]} in {match.string!r} may or may not be the generated {pairs[0].field}")
    return found


def _only(pairs: list[_Pair], value: Any) -> _Pair | None:
    if len({str(pair.new) for pair in pairs}) > 1 and not _is_time(pairs[0].field, value):
        raise Ambiguous(f"{value!r} stands for more than one generated {pairs[0].field}")
    return pairs[0] if pairs else None


def _context(fields: Fields, about: str) -> frozenset[str]:
    """The nouns nearest to a field: the closest enclosing name that has any, else the tool's."""
    nouns = (words(name) - _VERBS - _PARTS - _ID_WORDS for name in (*reversed(fields), about))
    return next(filter(None, nouns), frozenset())


def _field_names(path: Path) -> Fields:
    return tuple(part for part in path if isinstance(part, str) and not part.startswith("$"))


def _is_value(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool) and value != ""


def _is_distinctive(value: Any) -> bool:
    text = str(value)
    return len(text) >= 7 or (len(text) >= 3 and isinstance(value, str) and not (text.isdigit() or text.isalpha()))


def _is_time(field: str, value: Any) -> bool:
    return bool(words(field) & _TIME_WORDS or _TIME_TEXT.match(str(value)))
