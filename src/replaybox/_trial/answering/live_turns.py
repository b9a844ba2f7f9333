"""Let live trials run side by side up to their first writes, where that cannot change an answer.

The agent holds real values, and nothing translates them. So a trial whose state another has reset goes on only if its
first snapshot and all its reads come again exactly as they were.
"""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from copy import deepcopy
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from replaybox._errors import SandboxError
from replaybox._isolation.callers import LiveCall
from replaybox._isolation.waiting import Waiter, running_loop
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.lock import Unavailable
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.backend.state_names import START_KIND
from replaybox._trial.task_context import is_finished
from replaybox._trial.tool_call import Answerer, Deferred, Reply, ToolCall
from replaybox._values import canonical


class LiveTurns:
    """Stands around live mode's answerers, and has the backend in the trial's state whenever one of them runs."""

    def __init__(
        self, session: BackendSession, snapshot: Callable[[Waiter], Awaitable[Raw | None]], *answerers: Answerer
    ) -> None:
        self._trial, self._context = session.trial, session.context
        self._session = session
        self._hold = session.hold
        self._snapshot = snapshot
        self._answerers = answerers
        self._name = session.context.overlap, session.context.task.id
        self._start: Raw | None = None
        self._reads: dict[tuple[str, bytes], tuple[ToolCall, bytes]] = {}
        self._in_flight: list[Ticket] = []

    def join(self) -> None:
        """Only a finished recording shows that the agent reaches the backend through its tools and no other way."""
        is_recorded = False
        with suppress(SandboxError):
            is_recorded = self._context.overlap is not None and is_finished(self._context.path)
        # Otherwise no agent starts before its trial has the backend, and so none can be crowded out.
        if is_recorded and self._context.setup:
            self._hold.join(set())

    async def begin(self, wait: Waiter) -> Raw | None:
        """Reset the backend unless it has just been, and return the first snapshot."""
        hold = self._hold
        if await self._session.take(wait, self._name, START_KIND) != "alike":
            await self._setup(wait)
        self._start = await self._snapshot(wait)
        if hold.wants_repeat(START_KIND):
            earlier = self._start
            if earlier is not None:
                await self._setup(wait)
                self._start = await self._snapshot(wait)
            hold.note_repeat(START_KIND, is_same=earlier == self._start)
        hold.share(self._name, START_KIND)
        hold.rest()
        hold.is_agent_running = True
        return self._start

    async def take_for_good(self, wait: Waiter) -> None:
        if self._hold.overlaps and (not self._hold.is_kept or self._hold.is_shared):
            await self._take(None, wait)
            self._hold.keep()

    def offer(self, call: ToolCall) -> Reply | Deferred | None:
        found = next(found for answerer in self._answerers if (found := answerer.offer(call)) is not None)
        if isinstance(found, Reply) or not self._hold.overlaps or call.tool.is_stub:
            return found
        self._in_flight.append(ticket := Ticket(False, self._in_flight))
        return partial(self._answer, call, found, ticket)

    async def _answer(self, call: ToolCall, answer: Deferred, ticket: Ticket, wait: Waiter) -> Reply:
        hold, tool = self._hold, call.tool
        question = tool.name, canonical(call.record.encoded_args)
        # A request's response is handed on as it comes, and a read that is repeated may be a poll.
        is_read = tool.recorded and tool.rules.source and not (call.record.write or tool.options.never_run)
        kind = (tool.name,) if is_read and question not in self._reads else None
        try:
            await ticket.wait_for_turn(wait)
            if not (hold.can_share(self._name, kind) or (hold.is_kept and not hold.is_shared)):
                await ticket.wait_for_turn(wait, exclusive=True)
            await self._take(kind, wait)
            if kind is None:
                hold.keep()
            elif not hold.is_repeatable(kind):
                hold.keep_unless_slow()
            call.loop, earlier = running_loop(), None
            if kind and hold.wants_repeat(kind):
                earlier = await self._ask(call, wait)
                await self._setup(wait)
                await self._require_same(wait)
            else:
                hold.share(self._name, kind)
                ticket.mark_prepared()
            reply = await answer(wait)
            if kind and earlier is not None:
                hold.note_repeat(kind, is_same=earlier == reply.answer.text(), is_typical=not reply.error)
            self._reads[question] = call, b"" if hold.is_kept else reply.answer.text()
            return reply if hold.is_kept else self._copied(reply)
        except Unavailable:
            hold.crowd_out()
        except BaseException:
            hold.note_impatience(has_timed_out=True)
            raise
        finally:
            with self._trial.lock:
                self._in_flight.remove(ticket)
                if not self._in_flight:
                    hold.rest()
            ticket.mark_done()

    async def _take(self, kind: Hashable | None, wait: Waiter) -> None:
        found = await self._session.take(wait, None if self._hold.is_kept else self._name, kind)
        if found == "own":
            return
        if self._hold.is_kept:
            self._hold.crowd_out()
        if found == "other":
            await self._setup(wait)
        await self._require_same(wait)

    async def _require_same(self, wait: Waiter) -> None:
        is_same = await self._snapshot(wait) == self._start
        for call, answer in list(self._reads.values()):
            is_same = is_same and await self._ask(call, wait) == answer
        if not is_same:
            self._hold.crowd_out()

    async def _setup(self, wait: Waiter) -> None:
        with self._trial.stopwatch.preparing():
            await self._session.setup(wait)

    async def _ask(self, call: ToolCall, wait: Waiter) -> bytes:
        with self._trial.stopwatch.preparing():
            done = await self._session.perform(call, call.arguments, LiveCall(call.tool.name, True), wait)
        return done.reply("live").answer.text()

    def _copied(self, reply: Reply) -> Reply:
        """The tool may have returned the backend's own object, which the next trial's write would change."""
        try:
            return replace(reply, value=deepcopy(reply.value))
        except Exception:
            self._hold.keep()
            return reply
