"""Measure how much of its time a trial has used."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf

# freezegun replaces every module attribute that is `time.monotonic`, but does not look inside a partial.
now: Callable[[], float] = partial(getattr(sys.modules.get("freezegun.api"), "real_monotonic", time.monotonic))
_SHORTEST_PREPARATION = 120


class Stopwatch:
    """Runs while the agent works, and stands while the trial waits for the backend or a rate limit."""

    __slots__ = ("_asked_at", "_lock", "_paused_at", "_pauses", "_preparing_since", "_start", "limit")

    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self._start = now()
        self._paused_at = 0.0
        self._pauses = 0
        self._preparing_since: float | None = None
        self._asked_at: list[float] = []
        self._lock = threading.Lock()

    def elapsed(self) -> float:
        with self._lock:
            return (self._paused_at if self._pauses else now()) - self._start

    def overdue(self) -> bool:
        # The first test needs no lock, and settles nearly every call.
        if self.limit is None or now() - self._start <= self.limit:
            return False
        return max([self.elapsed(), *(now() - start for start in list(self._asked_at))]) > self.limit

    def preparation_overdue(self) -> bool:
        since = self._preparing_since
        return bool(self.limit and since and now() - since > max(self.limit, _SHORTEST_PREPARATION))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pause()
        try:
            yield
        finally:
            self._resume()

    @contextmanager
    def recording_a_call(self) -> Iterator[None]:
        """Replay will answer at once, so this is not the agent's time. Each call may take as long as the limit."""
        started = self._pause()
        if self._preparing_since:
            started = inf  # Catching up has a limit of its own.
        self._asked_at.append(started)
        try:
            yield
        finally:
            self._asked_at.remove(started)
            self._resume()

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """`setup`, catching up and snapshots are not the agent's time, but they may not take for ever."""
        self._preparing_since = self._pause()
        try:
            yield
        finally:
            self._preparing_since = None
            self._resume()

    def _pause(self) -> float:
        """Returns the time."""
        with self._lock:
            moment = now()
            self._pauses += 1
            if self._pauses == 1:
                self._paused_at = moment
        return moment

    def _resume(self) -> None:
        with self._lock:
            if self._pauses == 1:
                self._start += now() - self._paused_at
            self._pauses -= 1
