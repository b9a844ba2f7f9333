"""Order one trial's live calls: writes one at a time, reads side by side, all as they arrived."""

from __future__ import annotations

import threading

from replaybox._sandbox.backend import Unavailable
from replaybox._sandbox.waiting import Signal, Waiter


class Ticket:
    def __init__(self, write: bool, in_flight: list[Ticket], backlog: int) -> None:
        self.write = write
        self.backlog = backlog
        """How much of the trial's backlog came before this call."""
        self._earlier = list(in_flight)
        self._thread = threading.get_ident()
        self._prepared = Signal()
        self._done = Signal()

    @property
    def alone(self) -> bool:
        return all(ticket._done.done() for ticket in self._earlier)

    async def wait_for_turn(self, wait: Waiter, *, exclusive: bool = False) -> None:
        for ticket in self._earlier:
            signal = ticket._done if exclusive or self.write or ticket.write else ticket._prepared
            if wait.blocks and ticket._thread == threading.get_ident() and not signal.done():
                raise Unavailable(
                    "an async call of this trial is running on the event loop that this sync call would block. "
                    "Make the tool async, or call it through asyncio.to_thread"
                )
            await wait.until(signal)

    def mark_prepared(self) -> None:
        if not self._prepared.done():
            self._prepared.set_result(None)

    def mark_done(self) -> None:
        """A ticket that is cancelled while it waits must not let later ones overtake those before it."""
        if pending := [ticket for ticket in self._earlier if not (ticket._done.done() or self._prepared.done())]:
            self._earlier = pending[1:]
            pending[0]._done.add_done_callback(lambda _: self.mark_done())
            return
        self.mark_prepared()
        self._earlier = []
        self._done.set_result(None)
