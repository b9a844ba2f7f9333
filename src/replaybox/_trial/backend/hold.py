"""Decide when a trial holds the backend: for its calls, and between them only if coming back would cost too much.

A trial that comes back may have to run `setup` and make its calls again. So it lets go only on evidence that those
calls give the same answers then. The queue itself is in `lock`.
"""

import threading
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from math import inf
from typing import Any, Literal, NoReturn

from replaybox._data.stops import Stop
from replaybox._errors import TrialStopped
from replaybox._isolation.control import TrialControl
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._trial.backend.lock import PATIENCE, BackendState, Blocked, ReadersLock, Turn, Unavailable, lock_for
from replaybox._trial.overlap import Overlap, Peer
from replaybox._trial.task_context import TaskContext

CROWDED_OUT = Stop("outage", "other trials kept it from the backend for longer than it could wait")
"""A suite plays such a trial again, alone, when the others have ended."""

BEHIND_OTHERS = "most of it while other trials were at the backend, perhaps with a lock that it needed"

_QUICK_SETUP = 0.1
"""Seconds. One more `setup` this quick is worth its cost however little the agents think."""
_NOTICEABLE_WAIT = 0.02

type Found = Literal["own", "alike", "other"]
"""The state as the trial left it, one that another trial reached by the same calls, or any other."""


class BackendHold:
    """One trial's turns at the backend. Calls that run side by side in the trial share one."""

    def __init__(self, trial: TrialControl, context: TaskContext) -> None:
        self.held_before_setup: dict[int, object] = {}
        """The objects that the backend had before any `setup` that ran during the trial."""
        self.last_look: Callable[[Waiter], Awaitable[None]] | None = None
        self.is_kept = True
        """Whether the trial keeps the backend to its end, once it has used it."""
        self.is_agent_running = False
        """Only then can the trial have a lock that the backend's holder waits for."""
        self._trial = trial
        self._context = context
        backend = context.shared_backend
        self._lock = lock_for(*backend) if backend and not context.only_reads else None
        self._readers_lock = ReadersLock(*backend) if backend and context.only_reads else None
        self._overlap: Overlap | None = None
        self._turn: Turn | None = None
        self._state: BackendState | None = None
        self._setup_seconds = self._latest_seconds = self._seconds = self._waited = 0.0
        self._busy_otherwise = 0.0
        """The seconds that the backend was busy before the trial began, or for the trial itself."""
        self._thinking_since: float | None = None
        self._being_repeated: Hashable | None = None
        self._is_waiting = self._was_displaced = False
        self._mutex = threading.Lock()

    def join(self, polling_live: set[Any]) -> None:
        """Count the trial among those of its run that overlap, if there are any."""
        if self._lock and (overlap := self._context.overlap):
            self._overlap, self._busy_otherwise, self._thinking_since = overlap, overlap.busy_seconds(), now()
            self.is_kept = not self._context.setup
            overlap.peers[self] = Peer(self._context.cassette, polling_live, self.held_before_setup)

    def peers(self) -> list[Peer]:
        return [peer for hold, peer in self._overlap.peers.copy().items() if hold is not self] if self._overlap else []

    @property
    def overlaps(self) -> bool:
        return self._overlap is not None

    @property
    def is_held(self) -> bool:
        return self._turn is not None

    @property
    def is_shared(self) -> bool:
        return self._turn is not None and self._turn.is_shared

    @property
    def is_displaced(self) -> bool:
        """Whether the state that the trial left is known to be gone."""
        return bool(self._lock and self._overlap and self._state and self._state is not self._lock.state)

    def can_share(self, name: Hashable | None, kind: Hashable | None) -> bool:
        """Whether a read of this kind may run beside other trials' in the state that the backend has now."""
        return bool(self._lock and name and self._lock.state.name == name and self.is_repeatable(kind))

    async def take(self, wait: Waiter, name: Hashable | None = None, kind: Hashable | None = None) -> Found:
        """`name` is that of the state that the trial needs, and `kind` is given if it will only read."""
        if self._readers_lock:
            with self._trial.waiting():
                await self._readers_lock.take(wait, self._trial.check)
        lock, held = self._lock, self._turn
        if self._overlap and self._thinking_since is not None and self.is_agent_running:
            self._overlap.note_thinking(now() - self._thinking_since)
        self._thinking_since = None
        if held and lock and not lock.resume(held):
            held = self._turn = None
        if held is None or (held.is_shared and not self.can_share(name, kind)):
            limit = self._trial.stopwatch.limit or inf
            patience = min(PATIENCE, limit / 3) if self._overlap and self.is_agent_running else inf
            turn = Turn(self._trial.thread, lambda: name if self.is_repeatable(kind) else None, patience)
            self._turn = None
            await self._wait_for(turn, held, wait)
            self._turn = turn
        if not (lock and self._overlap and self._context.setup) or self._state is (state := lock.state):
            return "own"
        self._was_displaced = self._was_displaced or self._state is not None
        if not self.is_shared and (look := state.last_look):
            state.last_look = None
            with self._trial.waiting():
                await look(wait)
        if name is None or state.name != name:
            self._state = None
            return "other"
        self._state, self._seconds = state, state.seconds
        return "alike"

    async def _wait_for(self, turn: Turn, instead_of: Turn | None, wait: Waiter) -> None:
        if self._lock is None:
            return
        trial, started, self._is_waiting = self._trial, now(), True
        try:
            with trial.waiting(), self.in_use():
                await self._lock.take(turn, wait, trial.check, instead_of)
        except Unavailable as why:
            if self._overlap and isinstance(why, Blocked):
                self.crowd_out()
            trial.stop("outage", f"the backend cannot be had: {why}")
        except TrialStopped:
            raise
        except BaseException:
            if self._overlap:  # The agent's own timeout has cancelled the call.
                trial.note_stop(CROWDED_OUT)
            raise
        finally:
            self._is_waiting = False
            self._waited += now() - started

    def share(self, name: Hashable | None, kind: Hashable | None) -> None:
        """The backend is in the named state, and the trial is about to read it."""
        if self._lock and self._turn and name and self.is_repeatable(kind) and self._state is self._lock.state:
            self._lock.share(self._turn, name, self._seconds)

    def rest(self) -> None:
        """The trial has no call in flight, and its agent thinks."""
        turn, overlap, self._thinking_since = self._turn, self._overlap, now()
        if turn is None or overlap is None:
            return
        if self._state and not self.is_kept:
            self._state.last_look = self.last_look
        if self.is_kept or self._seconds >= overlap.usual_thinking:
            turn.idle_since = now()
            # The agent may think for longer than usual, or wait for a lock that a trial in the queue has.
            turn.kept_until = inf if self.is_kept else now() + 2 * self._seconds
        else:
            self.give_back()

    def give_back(self) -> None:
        self._thinking_since = now()
        with self._mutex:
            turn, self._turn = self._turn, None
        if turn and self._lock:
            self._lock.release(turn)

    def abandon(self) -> None:
        """The trial is over, but a call of it is still running."""
        if turn := self._turn:
            turn.abandoned_at = now()

    def leave(self) -> None:
        if self._readers_lock:
            self._readers_lock.release()
        if self._overlap:
            self._overlap.peers.pop(self, None)
        if self._state and self._state.last_look == self.last_look:
            self._state.last_look = None
        self.give_back()

    def note_change(self) -> None:
        """The backend is about to leave any state that another trial knows."""
        if self._lock:
            self._state = self._lock.state = BackendState()

    def note_work(self, seconds: float, *, is_setup: bool) -> None:
        """Add to what it would cost to come back."""
        if is_setup:
            self._setup_seconds, self._seconds = seconds, 0
        self._latest_seconds = 0 if is_setup else seconds
        self._seconds += seconds

    def keep(self) -> None:
        """The trial has done something that `setup` and catching up might not bring back."""
        if not self.is_kept:
            self.is_kept, self._being_repeated = True, None
            self.note_change()

    def is_repeatable(self, kind: Hashable | None) -> bool:
        return bool(not self.is_kept and self._overlap and self._overlap.repeatable.get(kind))

    def wants_repeat(self, kind: Hashable) -> bool:
        """Whether to make a call twice, with `setup` between. If that is too slow, the trial keeps the backend."""
        if self.is_kept or self.is_repeatable(kind):
            return False
        assert self._overlap
        if kind in self._overlap.repeatable or self._setup_seconds > max(_QUICK_SETUP, self._overlap.usual_thinking):
            self.keep()
        self._being_repeated = None if self.is_kept else kind
        return not self.is_kept

    def keep_unless_slow(self) -> None:
        """Where neither agents nor calls take any time, nothing would be won by making a call twice."""
        if self._overlap and max(self._overlap.usual_thinking, self._latest_seconds) < _NOTICEABLE_WAIT:
            self.keep()

    def note_repeat(self, kind: Hashable, *, is_same: bool, is_typical: bool = True) -> None:
        """An error that comes twice says nothing of the tool's other answers, so it is not typical."""
        assert self._overlap
        self._being_repeated = None
        if is_typical or not is_same:
            self._overlap.repeatable[kind] = is_same
        if not is_same:
            self.keep()

    def note_fields(self, kind: Hashable, names: set[str], *, were_repeated: bool) -> None:
        """One tool may do many jobs, as `run_sql` does. A field that no repeat has shown may hold a generated value."""
        assert self._overlap
        known = self._overlap.fields.setdefault(kind, set())
        if were_repeated:
            known |= names
        elif not names <= known:
            self._overlap.repeatable.pop(kind, None)
            self.keep()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the backend's own code, and the wait for it."""
        started = now()
        try:
            with self._overlap.busy() if self._overlap else nullcontext():
                yield
        finally:
            self._busy_otherwise += now() - started

    def crowd_out(self) -> NoReturn:
        self._trial.stop_with(CROWDED_OUT)

    def note_impatience(self, *, has_timed_out: bool) -> None:
        """The agent has stopped waiting for its calls. That is not its fault if other trials delayed them."""
        if self._overlap and has_timed_out and self._being_repeated:
            self._overlap.repeatable[self._being_repeated] = False  # Its next attempt should not be delayed again.
        # A sync `setup` or tool stops every trial on its event loop.
        seconds = self._waited + (max(self.seconds_of_others(), 0) if self._trial.loop else 0)
        was_delayed = seconds > _NOTICEABLE_WAIT or self._was_displaced or self._being_repeated
        if self._overlap and (self._is_waiting or (has_timed_out and was_delayed)):
            self._trial.note_stop(CROWDED_OUT)

    def seconds_of_others(self) -> float:
        """For how long other trials were at the backend, perhaps with a lock of the agent's, while this one ran."""
        return self._overlap.busy_seconds() - self._busy_otherwise if self._overlap else 0
