"""Know which of a suite's cassettes holds a write, without looking at them all for each new one.

With no `setup`, no task may repeat another's write. Whoever sends one names its cassette in a journal, so that every
process reads again only the cassettes that have changed. All of this happens while the backend is held.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.history import Identity
from replaybox._cassette.lines import from_json, to_json
from replaybox._files import disk_errors, lock_path


class SentWrites:
    """The writes of a folder's cassettes, by the name of each."""

    def __init__(self, folder: Path, names: Iterable[str], load: Callable[[str], Cassette | None]) -> None:
        self._folder = folder
        self._load = load
        self._names = set(names)
        self._unread = set(self._names)
        self._holders: dict[Identity, set[str]] = {}
        self._journal: Path | None = None
        self._offset = 0
        self._latest = ""

    def claim(self, own: str, write: Identity) -> Cassette | None:
        """Another cassette that holds this write. If there is none, `own` is taken to be about to send it."""
        is_first = self._journal is None
        path = self._journal = self._journal or lock_path(self._folder, "writes")
        with disk_errors("write", path), path.open("ab+") as journal:
            if not is_first:  # The first claim reads every cassette, and so starts at the journal's end.
                journal.seek(self._offset)
            for line in journal.read().splitlines():
                self._latest = from_json(line)
                self._unread |= {self._latest} & self._names
            found = self._find(own, write)
            # A reader puts off a cassette that is named last, so naming it once covers a whole run of its writes.
            if found is None and self._latest != own:
                journal.write(to_json(own) + b"\n")
                self._latest = own
                self._unread.add(own)
            self._offset = journal.tell()
        return found

    def _find(self, own: str, write: Identity) -> Cassette | None:
        for name in self._unread - {own}:
            for identity in cassette.index.writes if (cassette := self._load(name)) else ():
                self._holders.setdefault(identity, set()).add(name)
        self._unread &= {own, self._latest}
        holders = (self._load(name) for name in sorted(self._holders.get(write, set()) - {own}))
        return next((each for each in holders if each and write in each.index.writes), None)
