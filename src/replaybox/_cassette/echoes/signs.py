"""Look up which ignored values could have left their mark on a scalar of an answer."""

import base64
import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from replaybox._cassette.generated.shapes import TOKEN, is_value, whole
from replaybox._cassette.wording import Source, is_empty, measures_of
from replaybox._values import Json, canonical
from replaybox._values.diff import Path
from replaybox._values.walk import Leaf, is_key, leaves, texts_in

_NUMBER = re.compile(r"\d(?<![^\W_]\d)(?<!\d[.:-]\d)\d*(?![^\W_]|[.:-]\d)")
_HASH = re.compile(r"([0-9a-f]{6})[0-9a-f]*")
_NO_TOKEN = re.compile(r"[\W_]+")
_MOST_SEARCHES = 200


class Sighting(NamedTuple):
    """A part of an answer, with the sources that it holds and those that it may derive from."""

    path: Path
    value: Json
    row: Json
    verbatim: list[Source]
    derived: list[Source]


class _Text(NamedTuple):
    """A source's value, or a text inside it."""

    text: str
    squashed: str
    source: Source


class Signs:
    """Ignored values, indexed by the marks that they could leave."""

    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self._exact: dict[bytes, list[Source]] = defaultdict(list)
        self._whole: set[str] = set()
        self._derived: dict[str, list[Source]] = defaultdict(list)
        self._texts: list[_Text] = []
        self._by_edge: dict[str, list[int]] = defaultdict(list)
        self._edge_lengths: set[int] = set()
        self._by_first_word: dict[str, list[int]] = defaultdict(list)
        for source in sources:
            self.add(source)

    def add(self, source: Source) -> None:
        value = source.value
        if is_empty(value):
            return
        self._exact[canonical(value)].append(source)
        if type(value) is str:
            self._whole.add(value)
        for sign in _derived_values(value) if not is_port(source) else ():
            self._derived[sign].append(source)
        texts = [str(value)] if is_value(value) else [part for _, part, _ in leaves(value) if type(part) is str]
        for text in texts:
            plain = _squashed(text)
            for edge in {plain[:5], plain[-12:]}:
                self._by_edge[edge].append(len(self._texts))
                self._edge_lengths.add(len(edge))
            for word in text.split(maxsplit=1)[:1]:
                self._by_first_word[word].append(len(self._texts))
            self._texts.append(_Text(text, plain, source))

    def sightings(self, parts: Iterable[Leaf], answer: Json) -> Iterator[Sighting]:
        near: list[_Text] | None = None
        # The rows of a large answer repeat their keys and many values.
        unmarked_names: set[str] = set()
        unmarked_texts: set[str] = set()
        for path, value, row in parts:
            is_name = row is None and is_key(path)
            unmarked = unmarked_names if is_name else unmarked_texts
            if type(value) is str and value in unmarked:
                continue
            verbatim = self._exact.get(canonical(value), [])
            derived = [] if is_name else self._derived.get(str(value), [])
            if type(value) is str and not (verbatim or is_name):
                if near is None:
                    near = self._near(scalars := texts_in(answer))
                if inside := near and [each for each in near if each.text in value and _is_inside(each, value)]:
                    # What a whole value accounts for is no sign of another that begins alike.
                    verbatim = [each.source for each in inside]
                    rest = re.sub("|".join(whole(each.text) for each in inside), " ", value)
                    derived = derived + self._behind(rest, self._near({rest}, verbatim_too=True), scalars)
                else:
                    derived = derived + self._behind(value, near, scalars)
            if verbatim or derived:
                yield Sighting(path, value, row, verbatim, derived)
            elif type(value) is str:
                unmarked.add(value)

    def _behind(self, text: str, near: list[_Text], scalars: set[str]) -> list[Source]:
        """The sources of which a text has a measure, a digest or another spelling."""
        found: list[Source] = []
        for sign in _NUMBER.findall(text) + _HASH.findall(text):
            found += self._derived.get(sign, ())
        return found + [each.source for each in near if _is_reshaped(each, text, scalars)]

    def _near(self, scalars: set[str], *, verbatim_too: bool = False) -> list[_Text]:
        """The texts whose first word, start or end is somewhere in the answer. The rest need no closer look.

        An ignored value that stands whole in the answer would bring up every other that begins alike.
        """
        others = scalars if verbatim_too else scalars - self._whole
        everything = _NO_TOKEN.sub("", " ".join(map(_with_unquoted, others))).casefold()
        if len(self._by_edge) <= _MOST_SEARCHES:
            edges = {edge for edge in self._by_edge if edge in everything}
        else:
            pieces = (everything[at : at + size] for size in self._edge_lengths for at in range(len(everything) + 1))
            edges = self._by_edge.keys() & pieces
        positions = {at for edge in edges for at in self._by_edge[edge]}
        positions.update(at for word in self._by_first_word.keys() & scalars for at in self._by_first_word[word])
        return [self._texts[at] for at in sorted(positions)]


def is_port(source: Source) -> bool:
    """Whether a source is the port of an endpoint with `:*`. A server's links name the port that it was asked on."""
    return source.name == "port" and "url" in source.entry.query.args


def _is_inside(each: _Text, text: str) -> bool:
    return is_value(each.source.value) and bool(re.search(whole(each.text), text))


def _is_reshaped(each: _Text, text: str, scalars: set[str]) -> bool:
    """Whether a text has a value in another case or punctuation, only its start or end, or one of its listed words."""
    value, text = each.squashed, _with_unquoted(text)
    if not value or is_port(each.source) or type(each.source.value) in (int, float):
        return False
    if text in each.text and text in (words := each.text.split()) and scalars.issuperset(words):
        return True
    plain = _squashed(text)
    if len(value) < 8:
        return value == plain or value in map(str.casefold, TOKEN.findall(text))
    return value[:8] in plain or value[-12:] in plain or (len(plain) >= 5 and value.startswith(plain))


def _with_unquoted(text: str) -> str:
    return f"{text} {unquote(text)}" if "%" in text else text


@lru_cache(maxsize=1024)
def _squashed(text: str) -> str:
    return "".join(TOKEN.findall(text)).casefold()


def _derived_values(value: Json) -> Iterator[str]:
    """The usual things that a backend works out from a value: its measures, digests and parts."""
    yield from {str(measure) for measure in measures_of(value).values() if measure > 1}
    if type(value) is str:
        yield from _digests(value)
    elif isinstance(value, dict | list):
        yield from (str(part) for _, part, _ in leaves(value) if is_value(part))


@lru_cache(maxsize=1024)
def _digests(text: str) -> tuple[str, ...]:
    raw = text.encode(errors="replace")
    hashes = [hashlib.new(name, raw, usedforsecurity=False).hexdigest() for name in ("md5", "sha1", "sha256", "sha512")]
    checksum = zlib.crc32(raw)
    return *(each[:6] for each in hashes), str(checksum), f"{checksum:08x}"[:6], base64.b64encode(raw).decode()
