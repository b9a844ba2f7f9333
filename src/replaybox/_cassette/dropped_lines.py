"""Keep out the lines that were dropped on purpose, though a git merge has put them back in the file.

A union merge keeps both sides of any stretch that two branches changed, deleted lines included. So the header says
what is gone. A fresh recording starts a new `edition`, which each of its lines carries. `prune` and `verify` list the
lines that they drop under `dropped`, and a line that is recorded in such a place later carries a higher `revision`.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from replaybox._cassette.lines import Header, Line
from replaybox._files import digest


def next_edition(header: Header, earlier: Header | None) -> Header:
    """The header of a fresh recording, which takes the place of an `earlier` one."""
    replaces = (*earlier.replaces, *filter(None, [earlier.edition])) if earlier else ()
    return replace(header, edition=digest(header.recorded.isoformat(), *replaces)[:6], replaces=replaces)


def dropping(header: Header, lines: Iterable[Line]) -> Header:
    """The header with a note of these lines. What follows one of them needs no note of its own."""
    by_name = {line.name(): line for line in lines}
    revision = max(header.dropped.values(), default=0) + 1
    names = sorted(name for name, line in by_name.items() if line.after not in by_name)
    return replace(header, dropped=header.dropped | dict.fromkeys(names, revision))


def current(headers: list[Header]) -> list[Header]:
    """Of the headers that a merge has left in one file, those that no fresh recording has replaced."""
    replaced = {name for each in headers if each.edition for name in ("", *each.replaces)}
    return [each for each in headers if each.edition not in replaced] or headers


def combined(headers: list[Header]) -> Header:
    """The first header, with all that any of them has dropped or replaced."""
    names = dict.fromkeys(name for each in headers for name in each.dropped)
    return replace(
        headers[0],
        dropped={name: max(each.dropped.get(name, 0) for each in headers) for name in names},
        replaces=tuple(dict.fromkeys(name for each in headers for name in each.replaces)),
    )


class Revisions:
    """Works out, line by line in the file's order, the revision that each must have to count."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._by_name = dict(header.dropped)

    def required(self, line: Line) -> int:
        if not self._by_name or line.options is not None:
            return 0
        name = line.name()
        revision = max(self._by_name.get(each, 0) for each in (name, line.after, line.same_as, line.sample_of))
        if revision and not line.sample_of:
            self._by_name[name] = revision
        return revision

    def stamp(self, line: Line) -> Line:
        """Mark a line that is about to be written as one that counts."""
        if not line.recording:
            line.edition, line.revision = self._header.edition, self.required(line)
        return line
