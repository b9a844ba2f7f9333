"""Order one trial's live calls: writes one at a time, reads side by side, all as they arrived."""

import threading

from replaybox._isolation.waiting import Signal, Waiter
from replaybox._trial.backend.lock import Unavailable


class Ticket:
    """A live call's place among those of its trial that are in flight."""

    def __init__(self, write: bool, in_flight: list[Ticket], position: int = 0) -> None:
        self.write = write
        self.position = position
        """How many of the trial's calls came before this one."""
        self._earlier = list(in_flight)
        self._thread = threading.get_ident()
        self._prepared = Signal()
        self._done = Signal()

    @property
    def holds_back_later_calls(self) -> bool:
        return self.write or not self._prepared.done()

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
