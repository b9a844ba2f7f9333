"""Make each call of a stored trial on the backend, and stop at the first answer that was not true.

The agent gets the stored answers, with the generated values that it saw before, so that its model can be played back.
"""

import json
from functools import partial

from msgspec import Raw

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.alignment import is_reordering
from replaybox._cassette.generated.learning import Difference as FieldDifference
from replaybox._cassette.generated.translation import Doubt
from replaybox._cassette.history import Ledger
from replaybox._cassette.lines import Answer, Line, to_json, without_variant
from replaybox._cassette.rules import Query
from replaybox._data.stops import Stop
from replaybox._data.transcript import call_text, difference_rows
from replaybox._errors import SandboxError, TrialStopped
from replaybox._files import shown
from replaybox._isolation.waiting import Waiter
from replaybox._trial import misses
from replaybox._trial.answering.cassette import CassetteAnswerer
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.capture import CannotGoOn, Capture
from replaybox._trial.backend.checker import Data, poll_pauses
from replaybox._trial.backend.lock import Unavailable
from replaybox._trial.backend.recorder import Recorder
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.cursor import Cursor
from replaybox._trial.earlier import Difference, EarlierCalls, EarlierTrial
from replaybox._trial.local_effects import TRIAL_DIR
from replaybox._trial.tool_call import Deferred, Reply, ToolCall, open_answer
from replaybox._values.diff import differences
from replaybox._values.walk import last_name

_NO_SETUP = "with no `setup`, no write is sent, and what a write may have changed cannot be compared"


class ConfirmingAnswerer:
    """The end of the chain of a trial that retraces a stored one. Its calls reach the backend one at a time."""

    def __init__(self, session: BackendSession, cursor: Cursor, earlier: EarlierTrial) -> None:
        self.difference: Difference | None = None
        self.new_calls = 0
        self._unchecked = ""
        self._trial, self._context, self._local = session.trial, session.context, session.local
        self._cursor = cursor
        self._session = session
        self._earlier = earlier
        self._calls = EarlierCalls(earlier.calls)
        self._known = CassetteAnswerer(cursor, session.local)
        self._capture = Capture(session)
        self._recorder = Recorder(session, cursor.trail, cursor.writes)
        self._checker = self._recorder.catch_up.checker
        self._in_flight: list[Ticket] = []
        self._unsent = Ledger()
        self._last_write: Entry | None = None
        self._has_new_values = False
        """Whether the agent has given an ignored value, such as a fresh key, that the stored answers cannot echo."""
        self._may_record = session.context.setup is not None
        """Only while the backend, the cassette and the agent are all in one state, with the same generated values."""

    @property
    def unchecked(self) -> str:
        """Why something in the stored trial has not been compared, if it has not."""
        left = self._calls.first_unconfirmed()
        return self._unchecked or (f"played again, it did not get as far as {left}" if left else "")

    async def begin(self, wait: Waiter) -> Raw:
        """Reset the backend, and return its snapshot."""
        await self._session.take(wait)
        self._cursor.cassette.refresh()
        if self._context.setup:
            try:
                await self._recorder.catch_up.advance(0, SNAPSHOT, wait)
            except CannotGoOn as why:
                if why.stop.cause != "drift":
                    self._trial.stop_with(why.stop)
                # Another start matters only if the trial sees it, in an answer, in its end or in its verdict.
                self._may_record = False
        return await self._snapshot(self._earlier.initial, wait, is_final=False)

    async def end(self, wait: Waiter) -> Raw:
        """The snapshot of the state that the trial has left."""
        with self._trial.lock:
            ticket = Ticket(True, self._in_flight)
        await ticket.wait_for_turn(wait)
        if self._local.stubbed_writes or self._unsent.total:
            return self._earlier.final
        return await self._snapshot(self._earlier.final, wait, is_final=True)

    def offer(self, call: ToolCall) -> Deferred:
        known = self._known.offer(call)
        query = Query(call.tool.name, self._trial.secrets.conceal(call.record.encoded_args), call.tool.rules)
        # A path in the trial's folder is another one each time.
        position = None if call.tool.quiet else self._calls.take(query, by_tool_alone=self._local.folder.created)
        self._in_flight.append(ticket := Ticket(True, self._in_flight, len(self._cursor.trail) - 1))
        return partial(self._answer_in_turn, call, known, position, ticket)

    async def _answer_in_turn(
        self, call: ToolCall, known: Reply | None, position: int | None, ticket: Ticket, wait: Waiter
    ) -> Reply:
        try:
            await ticket.wait_for_turn(wait)
            self._trial.check()
            reply = await self._answer(call, known, position, ticket, wait)
            self._calls.note_confirmed(position)
            return reply
        except Unavailable as why:
            self._trial.stop("miss", f"{call.tool.name} cannot go live: {why}")
        except CannotGoOn as why:
            self._trial.stop_with(why.stop)
        except TrialStopped:
            raise
        except SandboxError as error:
            self._trial.fail(error)
        except BaseException as error:
            self._trial.note_stop(Stop("outage", f"{call.tool.name} was cut off by {type(error).__name__}"))
            raise
        finally:
            with self._trial.lock:
                self._in_flight.remove(ticket)
            ticket.mark_done()

    async def _answer(
        self, call: ToolCall, known: Reply | None, position: int | None, ticket: Ticket, wait: Waiter
    ) -> Reply:
        query = call.query
        stored = self._stored_reply(call, known, position)
        reply = stored or known
        if known and not call.tool.asks_backend:
            return known
        if not (stored or self._earlier.then_live or call.tool.quiet):
            self._trial.stop("miss", f"played again, it called {call.record}, to which the stored trial has no answer")
        if why := self._why_unsent(call):
            self._note_unsent(call, why)
            return reply or self._trial.stop("miss", f"{call.record} cannot go live: {why}")
        as_stored = query
        if position is not None and query.free:
            as_stored = Query(query.tool, self._earlier.calls[position].encoded_args, query.rules)
        expected = self._entry(reply.answer, call.query if reply is known else as_stored) if reply else None
        if call.record.write:
            self._last_write = Entry(0, Line(), as_stored, self._last_write)
            self._last_write.key = call.key
        found: list[FieldDifference] = []
        if self._may_record and call.entry is None and call.key not in self._cursor.cassette.index.answers:
            recorded = await self._record(call, expected, found, ticket, wait)
            if recorded is None:
                self._trial.stop("miss", f"{call.record} could not be recorded")
            reply = reply or recorded
        else:
            if call.record.write and not (known and reply and _are_equal(known.answer, reply.answer)):
                self._may_record = False
            self._recorder.catch_up.made.add(call)
            live = await self._ask(call, expected, position if stored else None, found, wait)
            if not reply or (found and self._earlier.then_live and not stored):
                self._may_record = False
                return self._reply(Answer.of(self._recorded_form(query, live.data()), awaited=live.awaited))
        if self._may_record and call.record.write and not (found and reply is known):
            await self._record_state_after(call, ticket, wait)
        if found and not self._is_excused(query):
            subject = call_text(query.tool, without_variant(query.args), 80)
            self._differ(subject, found, position, call.entry if reply is known else None)
        return reply

    def _stored_reply(self, call: ToolCall, known: Reply | None, position: int | None) -> Reply | None:
        """The stored answer. The cassette's own copy is better if it is the same one, since it fits this trial."""
        stored = None if position is None else self._earlier.calls[position]
        if stored is None or stored.answer is None:
            return None
        conceal = self._trial.secrets.conceal
        self._has_new_values = self._has_new_values or conceal(call.record.encoded_args) != stored.encoded_args
        if known and stored.source != "simulator":
            is_same = conceal(known.answer.data()) == stored.answer.data()
            if is_same or (stored.source == "cassette" and (self._has_new_values or self._local.folder.created)):
                return known
        return self._reply(stored.answer)

    def _reply(self, answer: Answer) -> Reply:
        if self._local.folder.created:
            answer = answer.with_text_replaced(TRIAL_DIR, self._local.folder_text())
        return Reply("live", answer, *open_answer(answer))

    def _entry(self, answer: Answer, query: Query) -> Entry:
        """An answer as a line that follows the stored trial's writes, whose ignored values it may echo."""
        if self._local.folder.created:
            answer = answer.with_text_replaced(self._local.folder_text(), TRIAL_DIR)
        return Entry(0, Line.of(self._trial.secrets.conceal(answer.data())), query, self._last_write)

    async def _record(
        self, call: ToolCall, expected: Entry | None, found: list[FieldDifference], ticket: Ticket, wait: Waiter
    ) -> Reply | None:
        """Add a call that the cassette lacks, in the generated values that the agent knows its things by."""

        def compare(live: Data) -> None:
            found[:] = self._compare(expected, call.query, live) if expected else []

        entry, is_new = await self._recorder.record(call, ticket, wait, compare)
        self.new_calls += is_new and not call.tool.quiet
        with self._trial.lock:
            return self._cursor.serve(call, entry, "live")

    async def _record_state_after(self, write: ToolCall, ticket: Ticket, wait: Waiter) -> None:
        """Even a write that the cassette has may lead to a new state, in this order of writes."""
        step, known = write.step, self._cursor.cassette.index.answers
        if self._context.snapshot and step and step.snapshot_key not in known and not self._local.stubbed_writes:
            with self._trial.stopwatch.preparing():
                await self._recorder.record_snapshot(step.snapshot_key, step, ticket.position + 1, ticket, wait)

    async def _ask(
        self, call: ToolCall, expected: Entry | None, position: int | None, found: list[FieldDifference], wait: Waiter
    ) -> Answer:
        """How long a job takes is no part of its answer: a poll may be at any of its answers, but must end alike."""
        answers, is_last = list[Answer](), True
        if position is not None and not call.record.write:
            answers, is_last = self._calls.poll(position, call.query)
        others = [] if is_last else [self._entry(answer, call.query) for answer in answers]
        pauses = poll_pauses()
        while True:
            live = await self._checker.ask(call, wait)
            found[:] = self._compare(expected, call.query, live.data) if expected else []
            if found and len(answers) > 1 and not is_last:
                found[:] = [] if any(not self._compare(each, call.query, live.data) for each in others) else found
            if not found or len(answers) < 2 or (pause := next(pauses, None)) is None:
                return Answer.of(live.data, awaited=live.awaited)
            with self._trial.waiting():
                await wait.sleep(pause)

    async def _snapshot(self, stored: Raw, wait: Waiter, *, is_final: bool) -> Raw:
        """The backend's, or the stored one where the backend's says nothing of this trial."""
        if not self._context.snapshot:
            return stored
        try:
            with self._trial.stopwatch.preparing():
                live = await self._capture.snapshot(wait)
            if stored:
                entry = Entry(0, Line(snapshot=stored), SNAPSHOT, self._last_write)
                if not (found := self._compare(entry, SNAPSHOT, live)) or self._is_excused(SNAPSHOT):
                    return stored
                if is_final:
                    self._differ("the final state", found, None, None)
            elif not self._context.setup and self._sees_recorded_writes(SNAPSHOT):
                return stored
            return Raw(to_json(self._recorded_form(SNAPSHOT, live)["snapshot"]))
        except CannotGoOn as why:
            self._trial.stop_with(why.stop)

    def _compare(self, expected: Entry, query: Query, live: Data) -> list[FieldDifference]:
        return self._checker.compare(expected, query, live, self._cursor.writes)

    def _recorded_form(self, query: Query, live: Data) -> Data:
        try:
            return self._checker.recorded_form(query, live)
        except Doubt as doubt:
            raise CannotGoOn(misses.in_doubt(query, doubt, "cannot be used")) from None

    def _why_unsent(self, call: ToolCall) -> str:
        if call.tool.options.never_run:
            return f"{call.tool.name} is never_run, so nothing can check its simulator"
        if self._unsent.seen(call.query.scopes):
            return self._unchecked
        return _NO_SETUP if call.record.write and not self._context.setup else ""

    def _note_unsent(self, call: ToolCall, why: str) -> None:
        self._unchecked = self._unchecked or why
        if call.record.write:
            self._unsent.add(call.query.scopes, 1)
            self._may_record = False

    def _is_excused(self, query: Query) -> bool:
        """With no `setup`, the writes that were sent while recording are still there, and may be what differs."""
        if self._context.setup or not self._sees_recorded_writes(query):
            return False
        self._unchecked = self._unchecked or _NO_SETUP
        return True

    def _sees_recorded_writes(self, query: Query) -> bool:
        cassettes = (self._cursor.cassette, *self._cursor.cassette.neighbours())
        writes = (write for cassette in cassettes for write in cassette.index.writes.values())
        return any(query is SNAPSHOT or query.overlaps(write) for write in writes)

    def _differ(self, subject: str, found: list[FieldDifference], position: int | None, line: Entry | None) -> None:
        rows = difference_rows(found, "live", 8, 80, "the trial had")
        where = (
            [f"  The trial's answer is in {shown(self._cursor.cassette.file.path)} line {line.number}."] if line else []
        )
        if all(is_reordering(old, new) for _, old, new in found):
            names = json.dumps(sorted({last_name(path) for path, _, _ in found}))
            where.append(f"  Only the order differs. If the backend fixes none, add unordered={names}.")
        message = "\n".join([f"{subject} differs on the backend", "", *(f"    {row}" for row in rows), *where])
        self.difference = self.difference or Difference(self._trial.secrets.conceal(message), position)
        self._trial.stop("drift", message)


def _are_equal(first: Answer, second: Answer) -> bool:
    return first is second or next(differences(first.data(), second.data()), None) is None
