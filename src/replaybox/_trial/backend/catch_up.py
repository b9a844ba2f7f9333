"""Bring the backend to a trial's state: run `setup`, and make again the calls that the trial has only replayed."""

from contextlib import suppress

from replaybox._cassette.history import START, Ledger
from replaybox._cassette.index import SNAPSHOT
from replaybox._cassette.lines import Line
from replaybox._cassette.volatile import Ambiguous
from replaybox._isolation.control import TrialControl
from replaybox._isolation.waiting import Waiter
from replaybox._redaction.secrets import MARK
from replaybox._trial import misses
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.capture import Capture
from replaybox._trial.backend.checker import Checker, poll
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.backend.writer import store
from replaybox._trial.cursor import Cursor
from replaybox._trial.task_context import CannotCall, TaskContext
from replaybox._trial.tool_call import ToolCall


class CatchUp:
    """Knows how far along the trial's calls the backend is."""

    def __init__(
        self, trial: TrialControl, context: TaskContext, cursor: Cursor, session: BackendSession, capture: Capture
    ) -> None:
        self.checker = Checker(trial, context, cursor.cassette, capture)
        self.has_begun = False
        self.made: set[ToolCall] = set()
        self._trial, self._context, self._cursor, self._session, self._capture = (
            trial,
            context,
            cursor,
            session,
            capture,
        )
        self._cassette = cursor.cassette
        self._position = 0
        self._start_checked = False
        self._others_writes: Ledger | None = None

    def is_behind(self, ticket: Ticket) -> bool:
        return any(map(self._is_due, self._cursor.trail[self._position : ticket.position]))

    def _is_due(self, call: ToolCall) -> bool:
        if call in self.made or call.entry is None:
            return False
        return bool(call.step) or self._cassette.index.hands_out_generated_values(call.entry)

    def backend_is_ours(self) -> bool:
        return bool(self._context.setup) or not self._writes_of_others().total

    def _writes_of_others(self) -> Ledger:
        if self._others_writes is None or not self.has_begun:
            self._others_writes = Ledger()
            for query in self._cassette.index.writes.values():
                self._others_writes.add(query.scopes, 1)
        return self._others_writes

    def _only_fetches_secret(self, call: ToolCall) -> bool:
        assert call.entry
        is_untouched = call.step is None and not self._writes_of_others().seen(call.query.scopes)
        return is_untouched and MARK.encode() in call.entry.line.text()

    def refuse_without_setup(self, call: ToolCall) -> None:
        if self._context.setup:
            return
        if self._writes_of_others().seen(call.query.scopes):
            self._trial.stop_with(misses.needs_setup(call, self._cassette))
        for neighbour in self._context.neighbours() if call.record.write else ():
            if call.query.identity in neighbour.index.writes:
                self._trial.stop_with(misses.needs_setup(call, neighbour))

    async def advance(self, ticket: Ticket, wait: Waiter) -> None:
        context = self._context
        if self.has_begun and not self.is_behind(ticket) and (self._start_checked or not context.snapshot):
            self._position = max(self._position, ticket.position)
            return
        with self._trial.stopwatch.preparing():
            if not self.has_begun:
                self._writes_of_others()
                self.has_begun = True
                await self._session.setup(wait)
            matters = context.setup or ticket.write or START not in self._cassette.index.answers
            if context.snapshot and matters and not self._start_checked and self.backend_is_ours():
                self._start_checked = True
                live = await self._capture.snapshot(wait)
                entry = store(self._cassette, START, None, Line.of(live))
                if found := self.checker.compare(SNAPSHOT, entry.line.data(), live):
                    self._trial.stop_with(misses.drift("the snapshot at the start", entry, found, self._cassette))
            while self._position < ticket.position:
                call = self._cursor.trail[self._position]
                if self._is_due(call) and (context.setup or self._only_fetches_secret(call)):
                    await self._repeat(call, wait)
                self._position += 1

    async def _repeat(self, call: ToolCall, wait: Waiter) -> None:
        assert call.entry
        recorded = self._cursor.answer(call.entry, call.query).data()
        live = recorded

        async def is_over() -> bool:
            nonlocal live
            live = (await self.checker.ask(call, wait)).data
            return not (self.checker.compare(call.query, recorded, live) and call.step and not call.record.write)

        await poll(is_over, wait)
        if call.step is None:
            return
        index = self._cassette.index
        if not index.volatile:
            pass
        elif (snapshot := index.answers.get(call.step.snapshot_key)) and self._context.snapshot:
            self.checker.compare(SNAPSHOT, self._cursor.answer(snapshot).data(), await self._capture.snapshot(wait))
        elif call.record.write and not index.hands_out_generated_values(call.entry):
            for entry in filter(index.hands_out_generated_values, index.reads_after.get(call.entry, ())):
                with suppress(Ambiguous, CannotCall):
                    answer = await self.checker.ask(self.checker.rebuild(entry), wait)
                    self.checker.compare(entry.query, self._cursor.answer(entry, entry.query).data(), answer.data)
        if found := self.checker.compare(call.query, recorded, live):
            self._trial.stop_with(misses.drift(str(call.record), call.entry, found, self._cassette))
