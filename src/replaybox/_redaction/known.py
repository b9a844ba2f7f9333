"""Look for the exact values of secrets that are already known, in each spelling that they travel in."""

import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from replaybox._redaction.names import is_slug
from replaybox._redaction.shapes import Span

_HEAD = 6
_FEW = 48
_UNMISTAKABLE = 12
_NAME_GOES_ON = re.compile(r"[-_]?[A-Za-z0-9]")
_NAME_BEGAN = re.compile(r"(?<=[A-Za-z0-9][-_])")


def spellings(secret: str) -> dict[str, str]:
    """The secret as it is, and as a URL, a form, JSON or a repr writes it."""
    if secret.isascii() and secret.replace("-", "").replace("_", "").isalnum():
        return {"": secret}
    return {
        "": secret,
        "url": quote(secret, safe="", errors="replace"),
        "form": quote_plus(secret, errors="replace"),
        "path": quote(secret, errors="replace"),
        "json": json.dumps(secret)[1:-1],
        "text": json.dumps(secret, ensure_ascii=False)[1:-1],
        "repr": repr(secret)[1:-1],
    }


class KnownValues:
    """A growing set of strings to search text for. One thread may add while others search."""

    def __init__(self) -> None:
        self._all: set[str] = set()
        self.in_order: list[str] = []
        # The first few are searched for one by one. A run may learn thousands, which are found by how they start.
        self._few: tuple[str, ...] = ()
        self._lengths: dict[str, frozenset[int]] = {}
        self.has_escapes = False

    def __len__(self) -> int:
        return len(self._all)

    def add(self, value: str) -> None:
        if value in self._all:
            return
        self._all.add(value)
        self.in_order.append(value)
        self.has_escapes |= not value.isascii() or not value.isprintable() or '"' in value or "\\" in value
        if len(self._few) < _FEW or len(value) < _HEAD:
            self._few += (value,)
        else:
            self._lengths[value[:_HEAD]] = self._lengths.get(value[:_HEAD], frozenset()) | {len(value)}

    def might_be_in(self, text: str) -> bool:
        for value in self._few:
            if value in text:
                return True
        return bool(self._lengths) and any(self._by_head(text))

    def spans(self, text: str) -> Iterator[Span]:
        for start, end in (*self._one_by_one(text), *(self._by_head(text) if self._lengths else ())):
            # "db-credentials-volume" is another name, and tells nothing of a secret called "db-credentials".
            is_part = _NAME_GOES_ON.match(text, end) or _NAME_BEGAN.match(text, start)
            if is_part and text[start:end].islower() and is_slug(text[start:end]):
                continue
            # A short secret inside a longer word or number is a coincidence.
            if end - start >= _UNMISTAKABLE or not (_joins(text, start) or _joins(text, end)):
                yield start, end

    def _one_by_one(self, text: str) -> Iterator[Span]:
        for value in self._few:
            start = text.find(value)
            while start >= 0:
                yield start, start + len(value)
                start = text.find(value, start + len(value))

    def _by_head(self, text: str) -> Iterator[Span]:
        lengths = self._lengths
        for start in [i for i in range(len(text) - _HEAD + 1) if text[i : i + _HEAD] in lengths]:
            for length in lengths[text[start : start + _HEAD]]:
                if start + length <= len(text) and text[start : start + length] in self._all:
                    yield start, start + length


def _joins(text: str, at: int) -> bool:
    """Whether a word runs across this position. The letters of an escape such as \\n or %20 are no word."""
    pair = text[max(at - 1, 0) : at + 1]
    escaped = text[max(at - 2, 0) : at - 1] == "\\" or text[max(at - 3, 0) : max(at - 2, 0)] == "%"
    return len(pair) == 2 and pair.isascii() and pair.isalnum() and not escaped
