"""What the trials of a run that overlap in time learn together: how long agents think, and what can be repeated."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from replaybox._isolation.stopwatch import now


class Peer(NamedTuple):
    """What the other trials in flight need of one trial."""

    cassette: object
    polling_live: set[Any]
    held_before_setup: dict[int, object]


class Overlap:
    """One for each run and process. A run of one trial at a time has none."""

    def __init__(self) -> None:
        self.repeatable: dict[Hashable, bool] = {}
        """For each kind of call that was made again after another `setup`, whether its answer was the same."""
        self.fields: dict[Hashable, set[str]] = {}
        """The names of the fields in those answers."""
        self.peers: dict[object, Peer] = {}
        self._thinking = 0.0
        self._pauses = 0
        self._users = 0
        self._busy = 0.0
        self._mutex = threading.Lock()

    @property
    def usual_thinking(self) -> float:
        """The mean of the seconds from one use of the backend to the same trial's next."""
        return self._thinking / (self._pauses or 1)

    def note_thinking(self, seconds: float) -> None:
        with self._mutex:
            self._thinking += seconds
            self._pauses += 1

    def busy_seconds(self) -> float:
        """For how long some trial has been using the backend, or waiting for it."""
        with self._mutex:
            return self._busy + (now() if self._users else 0)

    @contextmanager
    def busy(self) -> Iterator[None]:
        with self._mutex:
            self._busy -= 0 if self._users else now()
            self._users += 1
        try:
            yield
        finally:
            with self._mutex:
                self._users -= 1
                self._busy += 0 if self._users else now()
