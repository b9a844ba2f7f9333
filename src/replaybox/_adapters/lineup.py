"""Let parallel tool calls reach the sandbox in the order that the model made them. Knows no framework.

Frameworks start such calls on threads, which race. Calls take effect as they arrive, so a replay could find another
order than the recording did, and miss. Each call therefore waits until the one before it has arrived. From there on
they run side by side.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from typing import Any

from replaybox._sandbox.context import place
from replaybox._sandbox.stopwatch import now
from replaybox._sandbox.waiting import AWAITING, Signal, Waiter
from replaybox._sandbox.world import World

# The call ahead may never start, or may work for long before it calls anything.
_START_SECONDS = 1.0
_ARRIVAL_SECONDS = 0.25
_TICK = 0.002

_running: ContextVar[tuple[World, str] | None] = ContextVar("replaybox_running_call", default=None)


class _Turn:
    def __init__(self) -> None:
        self.started, self.finished = Signal(), Signal()
        self.events_at_start = 0
        self.is_claimed = False

    async def take(self, ahead: _Turn | None, world: World, wait: Waiter, run: Callable[[], Any]) -> Any:
        try:
            if ahead is not None and not ahead.finished.done():
                await ahead._until_arrived(world, wait)
            self.events_at_start = len(world.transcript)
            self.started.set_result(None)
            return await wait.settle(run())
        finally:
            self.finished.set_result(None)

    async def _until_arrived(self, world: World, wait: Waiter) -> None:
        await wait.until(self.started, _START_SECONDS)
        give_up_at = now() + _ARRIVAL_SECONDS
        while not self.finished.done() and len(world.transcript) == self.events_at_start and now() < give_up_at:
            await wait.until(self.finished, _TICK)


def _recording_world() -> World | None:
    here = place.get()
    return here if isinstance(here, World) and here.mode != "live" else None


async def in_order_of_entry(call_id: str, run: Callable[[], Awaitable[Any]]) -> Any:
    """For a framework that starts its calls in order, on an event loop."""
    world, outer = _recording_world(), _running.get()
    if world is None or outer == (world, call_id):  # An agent may have been wrapped twice.
        return await run()
    # The calls of an agent that is used as a tool make a line of their own.
    line = (_Turn, outer and outer[1])
    ahead, turn = world.extras.get(line), _Turn()
    world.extras[line] = turn
    token = _running.set((world, call_id))
    try:
        return await turn.take(ahead, world, AWAITING, run)
    finally:
        _running.reset(token)


async def behind(ahead: Hashable | None, own: Hashable, wait: Waiter, run: Callable[[], Any]) -> Any:
    """For a framework that starts its calls in any order. `ahead` and `own` name two calls of one reply."""
    world = _recording_world()
    if world is None:
        return await wait.settle(run())
    with world.lock:
        turns: dict[Hashable, _Turn] = world.extras.setdefault(_Turn, {})
        if own not in turns or turns[own].is_claimed:  # A model may use an id again.
            turns[own] = _Turn()
        turns[own].is_claimed = True
        turn, turn_ahead = turns[own], None if ahead is None else turns.setdefault(ahead, _Turn())
    return await turn.take(turn_ahead, world, wait, run)
