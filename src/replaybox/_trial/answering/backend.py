"""Answer a call that the cassette lacks: bring the backend to the trial's state, ask it, and store what it says."""

from functools import partial
from typing import Any, NoReturn, cast

from replaybox._cassette.history import START, Key, ReadKey
from replaybox._cassette.lines import Line
from replaybox._cassette.volatile import Ambiguous, Clash
from replaybox._data.stops import Cause, Stop
from replaybox._errors import SandboxError
from replaybox._isolation.control import TrialControl
from replaybox._isolation.waiting import Waiter
from replaybox._trial import misses
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.capture import Capture
from replaybox._trial.backend.catch_up import CatchUp
from replaybox._trial.backend.lock import Unavailable
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.backend.writer import note_write, store
from replaybox._trial.cursor import Cursor
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.task_context import CannotCall, TaskContext
from replaybox._trial.tool_call import Deferred, Reply, Step, ToolCall


class BackendAnswerer:
    """The end of record mode's chain."""

    def __init__(
        self, trial: TrialControl, context: TaskContext, cursor: Cursor, session: BackendSession, local: LocalEffects
    ) -> None:
        self.new_calls = 0
        self._trial = trial
        self._context = context
        self._cursor = cursor
        self._cassette = cursor.cassette
        self._session = session
        self._local = local
        self._capture = Capture(trial, session, local)
        self._catch_up = CatchUp(trial, context, cursor, session, self._capture)
        self._in_flight: list[Ticket] = []
        self._is_reserved = False

    async def reserve(self, wait: Waiter) -> None:
        """Take the backend now and keep it, rather than at the first unknown call."""
        self._is_reserved = True
        await self._session.take(wait)
        self._cassette.refresh()

    def offer(self, call: ToolCall) -> Deferred:
        self._in_flight.append(ticket := Ticket(call.record.write, self._in_flight, len(self._cursor.trail) - 1))
        if not call.record.write:
            self._cursor.polling_live.add(cast(ReadKey, call.key)[:2])
        return partial(self._answer, call, ticket)

    async def _answer(self, call: ToolCall, ticket: Ticket, wait: Waiter) -> Reply:
        try:
            await self._take_backend(ticket, wait)
            # Whoever had the backend before may have recorded this very call.
            if entry := self._cassette.index.answers.get(call.key):
                with self._trial.lock:
                    if not call.record.write:
                        self._cursor.polling_live.discard(cast(ReadKey, call.key)[:2])
                    reply = self._cursor.serve(call, entry, "cassette")
            else:
                self._catch_up.refuse_without_setup(call)
                await self._catch_up.advance(ticket, wait)
                ticket.mark_prepared()
                reply = await self._record(call, ticket, wait)
        except (Unavailable, CannotCall) as why:
            self._trial.stop("miss", f"{call.tool.name} cannot go live: {why}")
        except Ambiguous as why:
            self._stop_as_ambiguous(call.tool.name, why)
        except BaseException as error:
            self._give_up(call, error)
            if isinstance(error, SandboxError):  # A full disk is our error, not an answer for the agent to handle.
                self._trial.fail(error)
            raise
        finally:
            self._finish(ticket)
        self._trial.check()
        return reply

    async def complete_snapshots(self, wait: Waiter) -> None:
        """Take the snapshots of the trial's start and end, if they are unknown and can be had."""
        with self._trial.lock:
            key, step = self._cursor.history.snapshot_key(), self._cursor.tip
            if (
                not self._context.snapshot
                or self._local.stubbed_writes
                or all(map(self._cassette.index.answers.get, (START, key)))
            ):
                return
            self._in_flight.append(ticket := Ticket(True, self._in_flight, len(self._cursor.trail)))
        try:
            await self._take_backend(ticket, wait)
            if not all(map(self._cassette.index.answers.get, (START, key))) and self._catch_up.backend_is_ours():
                await self._catch_up.advance(ticket, wait)
                await self._record_snapshot(key, step, wait)
        except (Unavailable, Ambiguous, CannotCall) as why:
            self._stop_as_ambiguous("the snapshot", why)
        finally:
            self._finish(ticket)

    async def _take_backend(self, ticket: Ticket, wait: Waiter) -> None:
        await ticket.wait_for_turn(wait)
        if self._catch_up.is_behind(ticket):
            await ticket.wait_for_turn(wait, exclusive=True)
        self._trial.check()
        if not self._session.holds_backend:
            await self._session.take(wait)
            self._cassette.refresh()

    def _finish(self, ticket: Ticket) -> None:
        with self._trial.lock:
            self._in_flight.remove(ticket)
            if not (self._catch_up.has_begun or self._in_flight or self._is_reserved):
                self._session.give_back()
        ticket.mark_done()

    def _give_up(self, call: ToolCall, error: BaseException) -> None:
        """The call was cancelled or interrupted."""
        if call.entry is not None:
            return
        if call.record.write:
            message = f"{call.tool.name} was cut off by {type(error).__name__}, so it may or may not have happened"
            self._trial.note_stop(Stop("outage", message))
        elif not call.tool.quiet:
            with self._trial.lock:
                self._cursor.history.forget_read(cast(ReadKey, call.key))

    def _stop_as_ambiguous(self, subject: str, why: Exception) -> NoReturn:
        cause: Cause = "miss" if isinstance(why, Clash | Unavailable | CannotCall) else "drift"
        fix = "\n\nA `setup` that also resets the backend's counters leaves nothing to translate."
        self._trial.stop(cause, f"{subject} cannot be recorded truly: {why}{fix * isinstance(why, Ambiguous)}")

    async def _record(self, call: ToolCall, ticket: Ticket, wait: Waiter) -> Reply:
        trial, query, step, checker = self._trial, call.query, call.step, self._catch_up.checker
        arguments = checker.live_arguments(call)
        fields: dict[str, Any] = {"tool": query.tool, "args": query.args}
        if step is None:
            fields["repeat"] = cast(ReadKey, call.key)[2]
        else:
            fields["id"] = note_write(self._cassette, call)
        self._catch_up.made.add(call)
        call.begin("live")
        live, awaited, seen = await self._capture.answer(call, arguments, wait)
        if seen.read_folder:
            fields["folder"] = self._local.folder.digest()
        for stub in seen.stubs:
            paths = trial.secrets.conceal(["/".join(scope) for scope in stub.scopes])
            fields.setdefault("stubs", {}).setdefault(stub.tool, []).extend(paths)
        about = checker.translation.subject_of_answer(query) if checker.translation.is_needed else ""
        line = Line.of(checker.translation.to_recorded(live, about), awaited=awaited, **fields)
        entry = store(self._cassette, call.key, call.after, line)
        if entry.line is line:
            self.new_calls += not call.tool.quiet
        elif step and (found := checker.compare(query, self._cursor.answer(entry, query).data(), live)):
            trial.stop_with(misses.drift(str(call.record), entry, found, self._cassette))
        with trial.lock:
            if step is None and entry.line is not line:
                self._cursor.polling_live.discard(cast(ReadKey, call.key)[:2])
            reply = self._cursor.serve(call, entry, "live")
            moved = call.step if step or self._in_flight == [ticket] else None
        if (
            self._context.snapshot
            and moved
            and (step or moved.parent is call.after)
            and self._catch_up.backend_is_ours()
        ):
            with trial.stopwatch.preparing():
                await self._record_snapshot(moved.snapshot_key, moved, wait)
        return reply

    async def _record_snapshot(self, key: Key, step: Step | None, wait: Waiter) -> None:
        if key not in self._cassette.index.answers:
            live = await self._capture.snapshot(wait)
            store(self._cassette, key, step, Line.of(self._catch_up.checker.translation.to_recorded(live, "")))
