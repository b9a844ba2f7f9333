"""Store the project's root as a mark, so that paths under it match wherever the project is checked out.

Only a cassette's file has the mark. In memory, every path is today's.
"""

import re
from functools import cache
from pathlib import Path

import msgspec

MARK = b"<project.root>"
_MARK_AS_TEXT = rb"\u003cproject.root>"
"""The same JSON, for a user's own text that happens to be the mark."""
_NAME = rb"[\w.~%+@\x80-\xff-]"

_in_use: list[ProjectPaths] = []


class ProjectPaths:
    """Converts JSON text between the two forms."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._text = msgspec.json.encode(str(root).encode(errors="replace").decode())[1:-1]
        # The root must be a whole path's beginning: not the end of a URL or a longer path, nor half of a name.
        start = rb"(?:(?<!%b)(?<!/)|(?<=\\[nt])|(?<=file://))" % _NAME
        self._pattern = re.compile(rb"%b%b(?!\.*(?!\.)%b)(?=/(%b+)|)" % (start, re.escape(self._text), _NAME, _NAME))

    def portable(self, text: bytes) -> bytes:
        text = text.replace(MARK, _MARK_AS_TEXT)
        return self._pattern.sub(self._marked, text) if self._text in text and self._root.name else text

    def local(self, text: bytes) -> bytes:
        return text.replace(MARK, self._text)

    def _marked(self, found: re.Match[bytes]) -> bytes:
        # A root such as /app also begins the routes of a web service, so only what is on disk counts as under it.
        is_ambiguous = len(self._root.parts) <= 2
        return found[0] if is_ambiguous and not (found[1] and (self._root / found[1].decode()).exists()) else MARK


@cache
def paths_under(root: Path) -> ProjectPaths:
    _in_use.append(paths := ProjectPaths(root))
    return paths


def without_roots(text: bytes) -> bytes:
    """For a digest that must not change when the project moves."""
    for paths in reversed(_in_use) if b"/" in text or b"\\" in text else ():
        if paths._text in text and MARK in (portable := paths.portable(text)):
            return portable
    return text
