"""A cassette's line, placed in the tree of states."""

from collections.abc import Iterator

import msgspec

from replaybox._cassette.history import Key
from replaybox._cassette.lines import Line
from replaybox._cassette.rules import Query, Rules

SNAPSHOT = Query("", {}, Rules(read_only=True))
"""Stands for the call whose answer is a snapshot."""


class Entry(msgspec.Struct, eq=False):
    """A line with the call that it answers, the step that it follows, and its key under today's rules."""

    number: int
    line: Line
    query: Query
    parent: Entry | None
    key: Key = 0
    changes: bool = False
    worded: bool = False
    """Whether it, or a write on the way here, has ignored values that its answer could echo."""
    reworded: bool = False
    """Whether a write on the way here used other ignored values than the one that answers for it."""
    sees_writes: bool = True
    """False if no write on the way here overlaps it, which saves walking them."""
    rival: Entry | None = None
    """A line that today's rules take for the same call in the same state, but that answered otherwise."""
    samples: tuple[tuple[int, Line], ...] = ()
    """Its second samples, with their line numbers."""
    _fingerprint: str = ""

    def __post_init__(self) -> None:
        self.changes = self.line.changed
        if self.query.free:
            self.worded = True
        if (parent := self.parent) is not None and (parent.worded or parent.reworded):
            self.worded, self.reworded = self.worded or parent.worded, parent.reworded

    def __repr__(self) -> str:
        return f"<Entry of line {self.number}>"

    def fingerprint(self) -> str:
        """Names the line, wherever it comes to stand in the file and however its answer is edited."""
        if not self._fingerprint:
            self._fingerprint = self.line.name()
        return self._fingerprint

    def ancestors(self) -> Iterator[Entry]:
        entry = self.parent
        while entry is not None:
            yield entry
            entry = entry.parent
