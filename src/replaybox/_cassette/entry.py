"""A cassette's line, placed in the tree of states."""

from collections.abc import Iterator

from replaybox._cassette.history import Key
from replaybox._cassette.lines import Line
from replaybox._cassette.rules import Query, Rules

SNAPSHOT = Query("", {}, Rules(read_only=True))
"""Stands for the call whose answer is a snapshot."""


class Entry:
    """A line with the call that it answers, the step that it follows, and its key under today's rules."""

    __slots__ = (
        *("_fingerprint", "changes", "key", "line", "number", "parent", "query"),
        *("reworded", "rival", "samples", "sees_writes", "worded"),
    )

    def __init__(self, number: int, line: Line, query: Query, parent: Entry | None) -> None:
        self.number = number
        self.line = line
        self.query = query
        self.parent = parent
        self.key: Key = 0
        self._fingerprint = ""
        self.changes = line.changed
        self.worded: bool = bool(query.free) or (parent is not None and parent.worded)
        """Whether it, or a write on the way here, has ignored values that its answer could echo."""
        self.reworded: bool = parent is not None and parent.reworded
        """Whether a write on the way here used other ignored values than the one that answers for it."""
        self.sees_writes = True
        """False if no write on the way here overlaps it, which saves walking them."""
        self.rival: Entry | None = None
        """A line that today's rules take for the same call in the same state, but that answered otherwise."""
        self.samples: tuple[tuple[int, Line], ...] = ()
        """Its second samples, with their line numbers."""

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
