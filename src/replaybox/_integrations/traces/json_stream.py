"""Read the records of a JSON or JSON Lines file one at a time, however large the lists that hold them."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from replaybox._errors import Problem

LARGEST_RECORD = 64_000_000
END_OF_LIST = object()
_CHUNK = 1 << 20
_SPACE = re.compile(r"\s*")
_WRAPPERS = re.compile(r"(resource|scope|instrumentation_?library)_?spans|spans|batches|traces|data", re.IGNORECASE)
_decode = json.JSONDecoder().raw_decode


class JsonStream:
    """Lists, and the objects that only wrap lists, are entered. Any other value is a record."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0

    def records(self) -> Iterator[tuple[int, Any]]:
        """Each with its line. `END_OF_LIST` follows the last record of a list."""
        try:
            while self._peek():
                yield from self._walk()
        except RecursionError:
            raise Problem(self._line_here(), "its values are nested too deeply") from None

    def _walk(self) -> Iterator[tuple[int, Any]]:
        first, line = self._peek(), self._line_here()
        if first == "[":
            for _ in self._members("]"):
                yield from self._walk()
            yield line, END_OF_LIST
        elif first == "{":
            fields, is_wrapper = {}, False
            for _ in self._members("}"):
                if not isinstance(key := self._value(), str):
                    raise Problem(self._line_here(), "this is not valid JSON (a key must be text)")
                self._expect(":")
                if self._peek() == "[" and _WRAPPERS.fullmatch(key) and "role" not in fields:
                    is_wrapper = True
                    yield from self._walk()
                else:
                    fields[key] = self._value()
            if not is_wrapper:
                yield line, fields
        else:
            yield line, self._value()

    def _members(self, closer: str) -> Iterator[None]:
        self._at += 1
        if self._peek() != closer:
            yield
            while self._peek() == ",":
                self._at += 1
                yield
        self._expect(closer)

    def _expect(self, sign: str) -> None:
        if (found := self._peek()) != sign:
            problem = f"expected {sign!r}, found {found!r}" if found else "the file ends in the middle of a value"
            raise Problem(self._line_here(), f"this is not valid JSON ({problem})")
        self._at += 1

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except ValueError as error:
                if self._read_more():
                    continue
                stopped_at = getattr(error, "pos", self._at)
                line = self._line_here() + self._text.count("\n", self._at, stopped_at)
                raise Problem(line, f"this is not valid JSON ({getattr(error, 'msg', error)})") from None
            # A number may go on in the next chunk.
            if len(self._text) - end > 2 or not self._read_more():
                self._at = end
                return value

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        if (held := len(self._text) - self._at) > LARGEST_RECORD:
            limit = f"{LARGEST_RECORD // 1_000_000} MB"
            raise Problem(self._line_here(), f"the value that starts here is damaged, or larger than {limit}")
        if more := self._file.read(max(_CHUNK, min(held, LARGEST_RECORD + 1 - held))):
            self._line_here()
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _line_here(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line
