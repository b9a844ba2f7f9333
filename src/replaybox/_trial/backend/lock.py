"""Let one trial at a time hold the live backend, across threads, tasks and processes."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from replaybox._files import lock_path
from replaybox._isolation.spawning import standing_aside
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Signal, Waiter

_PATIENCE = 30
"""Seconds to wait for a live call that has outlasted its trial."""

_locks: dict[tuple[Path, str], BackendLock] = {}


class Unavailable(Exception):
    """Waiting for the backend would never end."""


class Turn:
    """One trial's place in the queue."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        """The thread that runs the trial, and so has to be free for the turn to end."""
        self.called = Signal()
        self.abandoned_at: float | None = None


class BackendLock:
    """The queue of trials for one backend."""

    def __init__(self, subject: Path, purpose: str) -> None:
        from filelock import FileLock  # Slow to import, and replay has no need of it.

        self._across_processes = FileLock(lock_path(subject, purpose), thread_local=False)
        self._queue: list[Turn] = []
        self._mutex = threading.Lock()

    async def take(self, turn: Turn, wait: Waiter, check: Callable[[], None]) -> None:
        """Wait for the turn. `check` raises when there is no longer any point."""
        with self._mutex:
            self._queue.append(turn)
            if len(self._queue) == 1:
                turn.called.set_result(None)
        try:
            with nullcontext() if turn.called.done() else standing_aside():
                while not turn.called.done():
                    self._refuse_endless_wait(turn, wait)
                    await wait.until(turn.called, 0.5)
                    check()
            while not self._try_across_processes():
                await wait.sleep(0.01)
                check()
        except BaseException:
            self.release(turn)
            raise

    def release(self, turn: Turn) -> None:
        with self._mutex:
            if self._queue[0] is turn:
                self._across_processes.release(force=True)
            self._queue.remove(turn)
            if self._queue and not self._queue[0].called.done():
                self._queue[0].called.set_result(None)

    def _try_across_processes(self) -> bool:
        try:
            self._across_processes.acquire(blocking=False)
        except TimeoutError:
            return False
        return True

    def _refuse_endless_wait(self, turn: Turn, wait: Waiter) -> None:
        with self._mutex:
            ahead = self._queue[: self._queue.index(turn)]
        if ahead and ahead[0].abandoned_at is not None and now() - ahead[0].abandoned_at > _PATIENCE:
            raise Unavailable("a live call from a trial that timed out is still running, and may yet change it")
        if wait.blocks and any(other.thread == threading.get_ident() and not other.abandoned_at for other in ahead):
            raise Unavailable(
                "another trial on this thread holds it, and a sync call cannot wait for that one without blocking "
                "it. Record them one at a time (-j 1), or make the call async"
            )


def lock_for(subject: Path, purpose: str) -> BackendLock:
    key = (subject.resolve(), purpose)
    return _locks.get(key) or _locks.setdefault(key, BackendLock(*key))
