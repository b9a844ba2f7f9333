"""Let one trial at a time hold the live backend, or several that only read one state of it.

This is the queue, across threads, tasks and processes. When a trial joins and leaves it is decided in `hold`.
"""

import os
import secrets
import threading
from collections.abc import Awaitable, Callable, Hashable
from contextlib import nullcontext
from math import inf
from pathlib import Path
lazy import fcntl

from replaybox._files import disk_errors, lock_path, read_if_present
from replaybox._isolation.spawning import standing_aside
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Signal, Waiter

PATIENCE = 30
"""Seconds to wait behind a trial that may never give the backend up."""

_locks: dict[tuple[Path, str], _BackendLock] = {}


class Unavailable(Exception):
    """Waiting for the backend would never end."""


class Blocked(Unavailable):
    """The holder may be waiting for the very trial that waits for it."""


class BackendState:
    """Stands for the backend from one change to the next."""

    def __init__(self) -> None:
        self.name: Hashable | None = None
        """Set once other trials may use it: each of them that would have brought about the same has this name."""
        self.seconds = 0.0
        """How long it took to bring about, once it has a name."""
        self.last_look: Callable[[Waiter], Awaitable[None]] | None = None
        """A check that its latest user wants made before it is gone."""


class Turn:
    """One trial's place in the queue."""

    def __init__(self, thread: int, only_reads: Callable[[], Hashable | None], patience: float) -> None:
        self.thread = thread
        """The thread that runs the trial, and so has to be free for the turn to end."""
        self.only_reads = only_reads
        """Names the state that the trial would read beside others. None if it needs the backend to itself."""
        self.patience = patience
        """Seconds to wait behind a holder whose agent is thinking."""
        self.called = Signal()
        self.has_begun = self.is_shared = False
        self.idle_since = inf
        self.kept_until = inf
        """When a trial that waits may take it away."""
        self.abandoned_at: float | None = None


class _BackendLock:
    """The queue of trials for one backend, and what this process knows of the backend's state."""

    def __init__(self, subject: Path, purpose: str) -> None:
        from filelock import FileLock  # Slow to import, and replay has no need of it.

        self.state = BackendState()
        path = lock_path(subject, purpose)
        self._across_processes = FileLock(path, thread_local=False)
        self._last_user = path.with_suffix(".user")
        self._token = secrets.token_hex()
        self._holders: list[Turn] = []
        self._queue: list[Turn] = []
        self._mutex = threading.RLock()

    async def take(self, turn: Turn, wait: Waiter, check: Callable[[], None], instead_of: Turn | None = None) -> None:
        """Wait for the turn. `check` raises when there is no longer any point. `instead_of` is a shared turn."""
        with self._mutex:
            if instead_of in self._holders:
                self._holders.remove(instead_of)
            # A trial whose thread this one blocks could not use its turn.
            is_urgent = instead_of or any(self._blocks(wait, other) for other in self._queue)
            self._queue.insert(0 if is_urgent else len(self._queue), turn)
            self._call_next()
        try:
            with nullcontext() if turn.called.done() else standing_aside():
                while not (turn.called.done() and self._try_across_processes()):
                    if turn.called.done():
                        await wait.sleep(0.002)
                    else:
                        await wait.until(turn.called, self._look_at_holders(turn, wait))
                    check()
            turn.has_begun = True
        except BaseException:
            self.release(turn)
            raise

    def release(self, turn: Turn) -> None:
        with self._mutex:
            for turns in (self._holders, self._queue):
                if turn in turns:
                    turns.remove(turn)
            if not self._holders:
                self._across_processes.release(force=True)
            self._call_next()

    def share(self, turn: Turn, name: Hashable, seconds: float) -> None:
        """Name the present state, and let in the trials that wait to read it."""
        with self._mutex:
            self.state.name, self.state.seconds, turn.is_shared = name, seconds, True
            self._call_readers()

    def resume(self, turn: Turn) -> bool:
        """Whether a turn that was kept idle is still the trial's. If so, it can no longer be taken away."""
        with self._mutex:
            turn.idle_since = turn.kept_until = inf
            return turn in self._holders

    def _call_next(self) -> None:
        if not self._queue:
            return
        if self._can_read(self._queue[0]) and all(holder.is_shared for holder in self._holders):
            self._call_readers()
        elif not self._holders:
            self._call(self._queue[0])

    def _call_readers(self) -> None:
        for turn in [turn for turn in self._queue if self._can_read(turn)]:
            turn.is_shared = True
            self._call(turn)

    def _can_read(self, turn: Turn) -> bool:
        # Without the lock, another process may have changed the state.
        is_known = self._across_processes.is_locked and self.state.name is not None
        return is_known and turn.only_reads() == self.state.name

    def _call(self, turn: Turn) -> None:
        self._queue.remove(turn)
        self._holders.append(turn)
        turn.called.set_result(None)

    def _try_across_processes(self) -> bool:
        with self._mutex:
            if self._across_processes.is_locked:
                return True
            try:
                self._across_processes.acquire(blocking=False)
            except TimeoutError:
                return False
            if read_if_present(self._last_user) != (user := f"{os.getpid()} {self._token}".encode()):
                self.state = BackendState()
                with disk_errors("write", self._last_user):
                    self._last_user.write_bytes(user)
            return True

    def _look_at_holders(self, turn: Turn, wait: Waiter) -> float:
        """Take away the turns that have been idle long enough, and return the seconds until the next look."""
        with self._mutex:
            for holder in list(self._holders):
                if turn.called.done():
                    break
                is_blocked = self._blocks(wait, holder)
                if holder.kept_until <= now() or (is_blocked and holder.kept_until < inf):
                    self.release(holder)
                elif is_blocked and not holder.has_begun:
                    self.release(holder)
                    holder.called, holder.is_shared = Signal(), False
                    self._queue.append(holder)
                elif is_blocked:
                    raise Blocked(
                        "another trial on this thread holds it, and a sync call cannot wait for that one without "
                        "blocking it. Record them one at a time (-j 1), or make the call async"
                    )
                elif now() - holder.idle_since > turn.patience:
                    raise Blocked("its holder has gone on for long without a call")
                elif holder.abandoned_at is not None and now() - holder.abandoned_at > PATIENCE:
                    raise Unavailable("a live call from a trial that timed out is still running, and may yet change it")
            return 0.01 if turn in self._queue[:1] else 0.1

    @staticmethod
    def _blocks(wait: Waiter, other: Turn) -> bool:
        return wait.blocks and other.thread == threading.get_ident() and other.abandoned_at is None


def lock_for(subject: Path, purpose: str) -> _BackendLock:
    key = (subject.resolve(), purpose)
    return _locks.get(key) or _locks.setdefault(key, _BackendLock(*key))


class ReadersLock:
    """Lets trials that only read hold the backend together, in any number of processes, while none that writes can.

    It is a shared lock on the file that `BackendLock` locks exclusively. Windows has no such lock, and goes without.
    """

    def __init__(self, subject: Path, purpose: str) -> None:
        self._path = lock_path(subject, purpose)
        self._descriptors: list[int] = []

    async def take(self, wait: Waiter, check: Callable[[], None]) -> None:
        """`check` raises when there is no longer any point in waiting."""
        while os.name == "posix" and not (self._descriptors or self._try()):
            await wait.sleep(0.005)
            check()

    def release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _try(self) -> bool:
        with disk_errors("create", self._path):
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self._descriptors.append(descriptor)
        return True
