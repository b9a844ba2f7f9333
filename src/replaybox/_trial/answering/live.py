"""Answer every call from the backend, and store nothing."""

from contextlib import suppress
from functools import partial

from replaybox._cassette.rules import Query
from replaybox._isolation.callers import LiveCall
from replaybox._isolation.waiting import Waiter, running_loop
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.lock import Unavailable
from replaybox._trial.backend.outage import outage_in
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.tool_call import Deferred, Reply, ToolCall


class LiveAnswerer:
    """The end of live mode's chain. A failed request goes to the agent, as it would in production."""

    def __init__(self, session: BackendSession) -> None:
        self.failures: list[BaseException] = []
        self._trial = session.trial
        self._session = session
        self._local = session.local
        self._in_flight: list[Ticket] = []

    def offer(self, call: ToolCall) -> Deferred:
        tool = call.tool
        if self._local.stubbed_writes:
            self._local.refuse_after_stub(Query(tool.name, call.record.encoded_args, tool.rules))
        call.begin("live")
        if not tool.rules.source:  # A server puts the requests that it gets in order by itself.
            return partial(self._run, call)
        self._in_flight.append(ticket := Ticket(call.record.write, self._in_flight))
        return partial(self._run_in_turn, call, ticket)

    async def _run_in_turn(self, call: ToolCall, ticket: Ticket, wait: Waiter) -> Reply:
        try:
            with suppress(Unavailable):  # Nothing is stored, so a call that cannot wait may overtake.
                await ticket.wait_for_turn(wait)
            ticket.mark_prepared()
            return await self._run(call, wait)
        finally:
            with self._trial.lock:
                self._in_flight.remove(ticket)
            ticket.mark_done()

    async def _run(self, call: ToolCall, wait: Waiter) -> Reply:
        call.loop = running_loop()
        seen = LiveCall(call.tool.name, not call.record.write)
        call.record.inner_writes = seen.writes
        done = await self._session.perform(call, call.arguments, seen, wait)
        with self._trial.lock:
            self._local.note_stubs(seen.stubs)
        if done.error and outage_in(done.error):
            self.failures.append(done.error)
        self._trial.check()
        return done.reply("live")
