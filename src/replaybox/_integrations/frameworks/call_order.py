"""Let parallel tool calls reach the sandbox in the order that the model made them. Knows no framework.

Frameworks start such calls on threads, which race. Calls take effect as they arrive, so a replay could find another
order than the recording did, and miss. Each call therefore waits until the one before it has arrived. From there on
they run side by side.
"""

from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from typing import Any

from replaybox._isolation.callers import caller
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import AWAITING, Signal, Waiter
from replaybox._trial.running_trial import RunningTrial, TrialLocal

# The call ahead may never start, or may work for long before it calls anything.
_START_SECONDS = 1.0
_ARRIVAL_SECONDS = 0.25
_TICK = 0.002

_running: ContextVar[tuple[RunningTrial, str] | None] = ContextVar("replaybox_running_call", default=None)
_latest_turns: TrialLocal[dict[str | None, _Turn]] = TrialLocal(lambda _: {})
"""The turn of the call that started last, by the id of the call that it is nested in."""
_named_turns: TrialLocal[dict[Hashable, _Turn]] = TrialLocal(lambda _: {})


class _Turn:
    """One call's place in the order: it waits for the call ahead, and the next call waits for it."""

    def __init__(self) -> None:
        self.started, self.finished = Signal(), Signal()
        self.events_at_start = 0
        self.is_claimed = False

    async def take(self, ahead: _Turn | None, trial: RunningTrial, wait: Waiter, run: Callable[[], Any]) -> Any:
        try:
            if ahead is not None and not ahead.finished.done():
                await ahead._until_arrived(trial, wait)
            self.events_at_start = len(trial.transcript)
            self.started.set_result(None)
            return await wait.settle(run())
        finally:
            self.finished.set_result(None)

    async def _until_arrived(self, trial: RunningTrial, wait: Waiter) -> None:
        await wait.until(self.started, _START_SECONDS)
        give_up_at = now() + _ARRIVAL_SECONDS
        while not self.finished.done() and len(trial.transcript) == self.events_at_start and now() < give_up_at:
            await wait.until(self.finished, _TICK)


def _trial_with_cassette() -> RunningTrial | None:
    here = caller.get()
    return here if isinstance(here, RunningTrial) and here.mode != "live" else None


async def in_order_of_entry(call_id: str, run: Callable[[], Awaitable[Any]]) -> Any:
    """For a framework that starts its calls in order, on an event loop."""
    trial, outer = _trial_with_cassette(), _running.get()
    if trial is None or outer == (trial, call_id):  # An agent may have been wrapped twice.
        return await run()
    # The calls of an agent that is used as a tool are ordered among themselves.
    latest, parent = _latest_turns.of(trial), outer[1] if outer else None
    ahead = latest.get(parent)
    turn = latest[parent] = _Turn()
    with _running.set((trial, call_id)):
        return await turn.take(ahead, trial, AWAITING, run)


async def after_call(ahead: Hashable | None, own: Hashable, wait: Waiter, run: Callable[[], Any]) -> Any:
    """For a framework that starts its calls in any order. `ahead` and `own` name two calls of one reply."""
    trial = _trial_with_cassette()
    if trial is None:
        return await wait.settle(run())
    with trial.lock:
        turns = _named_turns.of(trial)
        if own not in turns or turns[own].is_claimed:  # A model may use an id again.
            turns[own] = _Turn()
        turns[own].is_claimed = True
        turn = turns[own]
        turn_ahead = None if ahead is None else turns.setdefault(ahead, _Turn())
    return await turn.take(turn_ahead, trial, wait, run)
