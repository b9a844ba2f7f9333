"""Space the model requests of a run, so that high concurrency does not turn into outages."""

import math
import threading
import time

from replaybox._errors import SandboxError


class Limiter:
    """Hands out evenly spaced turns.

    There is no burst, because providers enforce a limit per minute over much shorter windows.
    """

    def __init__(self, per_minute: float) -> None:
        if not 0 < per_minute < math.inf:
            raise SandboxError(f"The limit on model requests per minute must be a number above 0, not {per_minute!r}.")
        self.per_minute = per_minute
        self._next_turn = -math.inf
        self._lock = threading.Lock()

    def delay(self) -> float:
        """Take the next turn, and return the seconds until it comes."""
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next_turn)
            self._next_turn = turn + 60 / self.per_minute
        return turn - now
