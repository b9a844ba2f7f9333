"""Run the calls that no cassette holds: stubs, `always_run` tools, and every tool in live mode."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from replaybox._cassette.codec import describe
from replaybox._cassette.history import Ledger
from replaybox._cassette.lines import Answer
from replaybox._cassette.rules import Query
from replaybox._sandbox import misses
from replaybox._sandbox.backend import Unavailable
from replaybox._sandbox.call_order import Ticket
from replaybox._sandbox.outage import outage_in
from replaybox._sandbox.request import Request
from replaybox._sandbox.visit import Reply
from replaybox._sandbox.waiting import Waiter, running_loop

if TYPE_CHECKING:
    from replaybox._sandbox.world import World


class Unrecorded:
    __slots__ = ("_in_flight", "_stubbed", "backend_failures", "local_calls", "stubs_with_effects")

    def __init__(self) -> None:
        self.stubs_with_effects: list[Query] = []
        """Writes that other tools could see, had they really happened."""
        self.local_calls = (0, 0)
        """How many `always_run` and stub calls have begun, and how many have ended."""
        self.backend_failures: list[BaseException] = []
        """In live mode, the failed requests that were passed on to the agent."""
        self._stubbed = Ledger()
        self._in_flight: list[Ticket] = []

    async def run(self, world: World, request: Request, wait: Waiter) -> tuple[Any, BaseException | None]:
        tool = request.tool
        args = tool.described(request.arguments)
        with world.lock:
            world.admit(request, args)
            if tool.recorded and self.stubs_with_effects:
                self.refuse_after_stub(world, Query(tool.name, args, tool.rules))
            elif write := tool.stubbed_write(request.arguments):
                self.note_stubs([write])
            ticket = Ticket(request.call.write, self._in_flight, 0) if tool.recorded and tool.rules.source else None
            self._in_flight += filter(None, [ticket])
        request.call.source = "live" if tool.recorded else "stub" if tool.is_stub else "always_run"
        try:
            if ticket:
                with suppress(Unavailable):  # Nothing is stored, so a call that cannot wait may overtake.
                    await ticket.wait_for_turn(wait)
                ticket.mark_prepared()
            reply = await (self._run_live if tool.recorded else self._run_locally)(world, request, wait)
        finally:
            if ticket:
                with world.lock:
                    self._in_flight.remove(ticket)
                ticket.mark_done()
        request.call.answer = Answer.of(reply.data(describe), awaited=reply.awaited)
        return reply.opened()

    def note_stubs(self, writes: Iterable[Query]) -> None:
        for write in writes:
            self.stubs_with_effects.append(write)
            self._stubbed.add(write.scopes, 1)

    def refuse_after_stub(self, world: World, query: Query) -> None:
        if self._stubbed.seen(query.scopes):
            world.stop_with(misses.after_stub(query, next(filter(query.overlaps, self.stubs_with_effects))))

    async def _run_live(self, world: World, request: Request, wait: Waiter) -> Reply:
        assert world.visit
        request.loop = running_loop()
        reply = await world.visit.perform(request, request.arguments, wait)
        with world.lock:
            self.note_stubs(request.stubs)
        if reply.error and outage_in(reply.error):
            self.backend_failures.append(reply.error)
        world.check()
        return reply

    async def _run_locally(self, world: World, request: Request, wait: Waiter) -> Reply:
        tool = request.tool
        with world.lock:
            self.local_calls = (self.local_calls[0] + 1, self.local_calls[1])
        try:
            result = tool.stub_answer(request.arguments) if tool.is_stub else request.invoke(request.arguments)
            return Reply(await wait.settle(result, world.loop) if request.awaited or tool.is_stub else result)
        except Exception as error:
            return Reply(error=error)
        finally:
            with world.lock:
                self.local_calls = (self.local_calls[0], self.local_calls[1] + 1)
