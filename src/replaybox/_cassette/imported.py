"""Know whether `setup` has been shown to reach the state in which an imported trace began.

A trace has no snapshot. The only evidence of its start is what it read before it wrote.
"""

from replaybox._cassette.entry import Entry
from replaybox._cassette.index import Index
from replaybox._cassette.rules import Query


class ImportedStart:
    """What the backend has said of a trace's first reads, in this process."""

    def __init__(self) -> None:
        self._agrees: dict[str, bool] = {}

    def note(self, entry: Entry, agrees: bool) -> None:
        if entry.line.span:
            self._agrees[entry.fingerprint()] = agrees and self._agrees.get(entry.fingerprint(), True)

    def objection(self, index: Index, write: Query) -> str | None:
        """Why a write may not be sent, if it is one of the trace's."""
        if write.identity not in index.imported_writes:
            return None
        # These saw no write, and were asked for the first time.
        first = [each for each in index.entries if each.line.span and each.key == (each.query.identity, 0, 0)]
        if not (reads := [each for each in first if each.query.overlaps(write)]):
            return "the trace read nothing that it changes beforehand"
        for read in reads:
            if not (agrees := self._agrees.get(read.fingerprint())):
                return f"{read.query.tool} (line {read.number}) {'was not compared' if agrees is None else 'differs'}"
        return None
