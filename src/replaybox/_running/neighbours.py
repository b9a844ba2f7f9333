"""Let a task's trials look into the cassettes of the suite's other tasks."""

import threading
from collections.abc import Callable, Collection, Iterator
from itertools import cycle, islice
from pathlib import Path

from replaybox._cassette.cassette import Cassette

_CHECKS_FOR_EACH_LOOK = 2


class Neighbours:
    """The suite's cassettes by name, loaded when first needed and apart from those that their own trials use."""

    def __init__(
        self, names: Collection[str], path: Callable[[str], Path], load: Callable[[Path], Cassette], *, may_change: bool
    ) -> None:
        self._names = names
        self._path = path
        self._load = load
        self._may_change = may_change
        # Trials go through these two while others record, so they are replaced and never changed.
        self._loaded: dict[str, Cassette] = {}
        self._sampled: dict[str, Cassette] = {}
        self._outdated = dict.fromkeys(names)
        self._in_turn = cycle(names)
        self._mutex = threading.RLock()

    def get(self, name: str) -> Cassette | None:
        """A cassette as it is on disk now."""
        with self._mutex:
            self._outdated.pop(name, None)  # Before it is read, so that a change in the meantime is not lost.
            try:
                if cassette := self._loaded.get(name):
                    cassette.refresh()
                elif (path := self._path(name)).exists():
                    self._loaded = self._loaded | {name: (cassette := self._load(path))}
            except BaseException:
                self.note_change(name)
                raise
            if cassette and cassette.index.sampled and name not in self._sampled:
                self._sampled = self._sampled | {name: cassette}
            return cassette

    def note_change(self, name: str) -> None:
        self._outdated[name] = None

    def others(self, own: str) -> Iterator[Cassette]:
        """As they are on disk now."""
        self._update(own, len(self._names))
        return _without(own, self._loaded)

    def witnesses(self, own: str, only_sampled: bool) -> Iterator[Cassette]:
        """With all that this process has recorded. What other processes record is noticed a few cassettes at a time.

        Every reworded call asks, and to look at every file each time would make a large suite quadratic.
        """
        self._update(own, _CHECKS_FOR_EACH_LOOK)
        return _without(own, self._sampled if only_sampled else self._loaded)

    def _update(self, own: str, checks: int) -> None:
        with self._mutex:
            next_in_turn = islice(self._in_turn, checks if self._may_change else 0)
            for name in self._outdated.copy() | dict.fromkeys(next_in_turn):
                if name != own:
                    self.get(name)


def _without(own: str, cassettes: dict[str, Cassette]) -> Iterator[Cassette]:
    return (cassette for name, cassette in cassettes.items() if name != own)
