"""Answer a call that the cassette lacks: bring the backend to the trial's state, ask it, and store what it says."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import cast

from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.entry import SNAPSHOT
from replaybox._cassette.history import START, Identity, Key, ReadKey
from replaybox._data.stops import Stop
from replaybox._errors import SandboxError, TrialStopped
from replaybox._isolation.clock import frozen
from replaybox._isolation.waiting import Waiter
from replaybox._trial import misses
from replaybox._trial.answering.reads_only import can_check_start, sent_earlier
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.capture import CannotGoOn
from replaybox._trial.backend.lock import Unavailable
from replaybox._trial.backend.recorder import Recorder
from replaybox._trial.backend.second_samples import SecondSamples
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.backend.state_watch import changed_by_read
from replaybox._trial.backend.writer import is_member, note_member, other_start, store_sample
from replaybox._trial.cursor import Cursor
from replaybox._trial.tool_call import Deferred, Reply, Step, ToolCall


class BackendAnswerer:
    """The end of record mode's chain."""

    def __init__(self, session: BackendSession, cursor: Cursor) -> None:
        self.new_calls = 0
        self.added: set[str] = set()
        """The new lines, but for repeats of a read, which replay would answer from the first."""
        self._trial, self._context, self._local = session.trial, session.context, session.local
        self._cursor = cursor
        self._cassette = cursor.cassette
        self._session = session
        self._hold = session.hold
        self._recorder = Recorder(self._session, cursor.trail, cursor.writes)
        self._catch_up = self._recorder.catch_up
        self._in_flight: list[Ticket] = []
        self._is_reserved = False

    def join_suite(self) -> None:
        self._hold.join(self._cursor.polling_live)
        if self._hold.overlaps:
            self._hold.last_look = self._last_look
            self._cursor.is_polled_by_peer = self._is_polled_by_peer

    async def reserve(self, wait: Waiter) -> None:
        """Take the backend now and keep it, rather than at the first unknown call."""
        self._is_reserved = True
        await self._session.take(wait)
        self._cassette.refresh()
        self._rest()

    async def join_world(self, wait: Waiter) -> None:
        """Check, once for each task, that it starts in the state that its world's cassette starts in."""
        task, cassette = self._context.task, self._cassette
        is_checked = task.world and self._context.snapshot and not self._context.only_reads
        if not is_checked or is_member(self._context):
            return
        await self._take(wait)
        if is_member(self._context) or self._catch_up.others_writes().total:
            self._rest()
            return
        try:
            with self._context.fingerprints.assuming_same_start():
                await self._catch_up.advance(0, SNAPSHOT, wait)
        except CannotGoOn as why:
            for member in sorted(cassette.index.members.keys() - {task.id}) if why.stop.cause == "drift" else ():
                self._trial.fail(other_start(task, member, why.stop))
            self._trial.stop_with(why.stop)
        note_member(self._context)
        self._rest()

    async def start_first_recording(self, wait: Waiter) -> None:
        """See the state before the agent runs, so that a change which goes through no tool shows at the end."""
        context = self._context
        # With no `setup`, a trial that has sent a write cannot be played again, so it must not be crowded out.
        if not (context.setup or context.has_local_world() or self._cassette.file.header.finished):
            await self.reserve(wait)
        await self.join_world(wait)
        if self._context.snapshot and (self._lacks(START) or not self._cassette.file.header.finished):
            await self._take(wait)
            try:
                await self._catch_up.advance(0, SNAPSHOT, wait)
            except CannotGoOn as why:
                self._trial.stop_with(why.stop)
            self._rest()

    def offer(self, call: ToolCall) -> Deferred:
        self._in_flight.append(ticket := Ticket(call.record.write, self._in_flight, len(self._cursor.trail) - 1))
        self._note_polling(call, is_live=call.unproven is None)
        return partial(self._answer, call, ticket)

    async def complete(self, wait: Waiter) -> list[str]:
        """Add what the trial's lines still lack: the snapshots of its start and end, and second samples.

        Returns what the user should know of the samples.
        """
        cursor = self._cursor
        with self._trial.lock:
            key, step, position = cursor.history.snapshot_key(), cursor.tip, len(cursor.trail)
            self._in_flight.append(ticket := Ticket(True, self._in_flight, position))
        try:
            for call, fields in cursor.moved.values() if self._context.snapshot else ():
                self._trial.fail(changed_by_read(str(call.record), fields))
            if self._in_flight == [ticket]:
                if self._hold.is_displaced:
                    self._catch_up.lose_backend()
                elif self._context.snapshot and self._catch_up.has_begun:
                    await self._take(wait)
                await self._recorder.effects.at_end(wait)
            if self._context.snapshot and not self._local.stubbed_writes and (self._lacks(START) or self._lacks(key)):
                await self._take_backend(ticket, wait)
                if self._lacks(START) and not self._catch_up.others_writes().total:
                    await self._catch_up.advance(position, SNAPSHOT, wait)
                await self._take_snapshot(key, step, position, ticket, wait)
            if self._context.setup and any(call.query.free for call in cursor.trail):
                return await self._take_second_samples(ticket, wait)
        except Unavailable as why:
            self._trial.stop("miss", f"the snapshot cannot be recorded truly: {why}")
        except CannotGoOn as why:
            self._trial.stop_with(why.stop)
        finally:
            self._finish(ticket)
        return []

    async def _answer(self, call: ToolCall, ticket: Ticket, wait: Waiter) -> Reply:
        try:
            await self._take_backend(ticket, wait, call)
            reply = self._serve_if_known(call) or await self._go_live(call, ticket, wait)
        except Unavailable as why:
            self._trial.stop("miss", f"{call.tool.name} cannot go live: {why}")
        except CannotGoOn as why:
            self._trial.stop_with(why.stop)
        except BaseException as error:
            self._give_up(call, error)
            if isinstance(error, SandboxError):  # A full disk is our error, not an answer for the agent to handle.
                self._trial.fail(error)
            raise
        finally:
            self._finish(ticket)
        self._trial.check()
        return reply

    def _serve_if_known(self, call: ToolCall) -> Reply | None:
        """Whoever had the backend before may have recorded this very call."""
        if (entry := self._cassette.index.answers.get(call.key)) is None:
            return None
        with self._trial.lock:
            self._note_polling(call, is_live=False)
            return self._cursor.serve(call, entry, "cassette")

    async def _go_live(self, call: ToolCall, ticket: Ticket, wait: Waiter) -> Reply:
        if call.unproven and call.unproven[1].contradiction:
            self._trial.stop_with(misses.unproven(*call.unproven, self._cassette, can_record=False))
        if not self._context.only_reads:
            self._refuse_without_setup(call)
        elif can_check_start(self._context) and (
            self._context.settings.setup or sent_earlier(self._context, call.query)
        ):
            await self._catch_up.require_start(wait)
        if call.unproven:
            sample = await self._recorder.second_sample(call.unproven[0], call, ticket.position, ticket, wait)
            entry, is_new = store_sample(self._cassette, call.unproven[0], sample), True
        else:
            entry, is_new = await self._recorder.record(call, ticket, wait)
        self.new_calls += is_new and not call.tool.quiet
        if is_new and not (call.unproven or entry.line.repeat):
            self.added.add(entry.fingerprint())
        with self._trial.lock:
            self._note_polling(call, is_live=is_new and call.unproven is None)
            if (reply := self._cursor.serve(call, entry, "live")) is None:
                assert call.unproven
                self._trial.stop_with(misses.unproven(*call.unproven, self._cassette, can_record=True))
            step, is_alone = call.step, self._in_flight == [ticket]
        if step and not call.record.write:
            self._hold.keep()
        # The state after a read that changed is this trial's only if no other call has moved it too.
        if self._context.snapshot and step and (call.record.write or (is_alone and step.parent is call.after)):
            await self._take_snapshot(step.snapshot_key, step, ticket.position + 1, ticket, wait)
        return reply

    def _note_polling(self, call: ToolCall, *, is_live: bool) -> None:
        """The trial that first records a read makes its repeats live."""
        if not call.record.write:
            question = cast(ReadKey, call.key)[:2]
            (self._cursor.polling_live.add if is_live else self._cursor.polling_live.discard)(question)

    def _lacks(self, key: Key) -> bool:
        """Whether a snapshot is unknown, or would be known with a sample that has this trial's ignored values."""
        if (entry := self._cassette.index.answers.get(key)) is None or self._cursor.changes_behind(entry, None):
            return True
        try:
            self._cursor.answer(entry)
        except Unproven as why:
            return not why.contradiction
        return False

    async def _take_snapshot(self, key: Key, step: Step | None, position: int, ticket: Ticket, wait: Waiter) -> None:
        if self._catch_up.others_writes().total or not self._lacks(key):
            return
        with self._trial.stopwatch.preparing():
            if (entry := self._cassette.index.answers.get(key)) and not self._cursor.changes_behind(entry, None):
                store_sample(
                    self._cassette, entry, await self._recorder.second_sample(entry, None, position, ticket, wait)
                )
            else:
                await self._recorder.record_snapshot(key, step, position, ticket, wait)
                self.added.add(self._cassette.index.answers[key].fingerprint())

    async def _take_second_samples(self, ticket: Ticket, wait: Waiter) -> list[str]:
        samples = SecondSamples(self._cassette, self._cursor.trail[: ticket.position])
        if not samples.are_needed():
            return []
        await self._take_backend(ticket, wait)
        recorder = Recorder(self._session, samples.calls, samples.writes)
        with self._trial.stopwatch.preparing():
            notices = await samples.take(recorder, ticket, wait)
            if recorder.catch_up.has_begun:
                # Whoever looks at the backend afterwards should find the trial's values, not made-up ones.
                self._catch_up.restart()
                try:
                    await self._catch_up.advance(ticket.position, SNAPSHOT, wait)
                except CannotGoOn:
                    self._catch_up.restart()
        return notices

    async def _take_backend(self, ticket: Ticket, wait: Waiter, call: ToolCall | None = None) -> None:
        await ticket.wait_for_turn(wait)
        hold, name, kind = self._hold, None, None
        if call and not (hold.is_kept or call.unproven or self._cursor.polled):
            name = self._recorder.names.name(ticket.position)
            kind = None if call.record.write else self._recorder.kind_of(call, ticket.position)
        if self._catch_up.has_writes_to_make(ticket.position) or (hold.is_shared and not hold.can_share(name, kind)):
            await ticket.wait_for_turn(wait, exclusive=True)
        self._trial.check()
        await self._take(wait, ticket.position, name, kind)

    async def _take(
        self, wait: Waiter, position: int = 0, name: Hashable | None = None, kind: Hashable | None = None
    ) -> None:
        was_held = self._hold.is_held
        found = await self._session.take(wait, name, kind)
        if found == "alike":
            self._catch_up.take_over(position)
        elif found == "other":
            self._catch_up.lose_backend()
        if found != "own" or not was_held:
            self._cassette.refresh()

    def _rest(self) -> None:
        if self._catch_up.has_begun or self._is_reserved:
            self._hold.rest()
        else:
            self._hold.give_back()

    async def _last_look(self, wait: Waiter) -> None:
        """This runs in the trial that has taken the backend over, so whatever goes wrong stays with this one."""
        assert self._context.clock
        with suppress(TrialStopped), frozen(self._context.clock):
            await self._recorder.effects.before_losing_backend(wait)

    def _is_polled_by_peer(self, question: tuple[Identity, int]) -> bool:
        return any(peer.cassette is self._cassette and question in peer.polling_live for peer in self._hold.peers())

    def _finish(self, ticket: Ticket) -> None:
        with self._trial.lock:
            self._in_flight.remove(ticket)
            if not self._in_flight:
                self._rest()
        ticket.mark_done()

    def _give_up(self, call: ToolCall, error: BaseException) -> None:
        """The call was cancelled or interrupted."""
        if call.entry is not None:
            return
        self._hold.note_impatience(has_timed_out=not isinstance(error, SandboxError))
        if call.record.write:
            message = f"{call.tool.name} was cut off by {type(error).__name__}, so it may or may not have happened"
            self._trial.note_stop(Stop("outage", message))
        elif not call.tool.quiet:
            with self._trial.lock:
                self._cursor.history.forget_read(cast(ReadKey, call.key))

    def _refuse_without_setup(self, call: ToolCall) -> None:
        if self._context.setup:
            return
        if self._catch_up.others_writes().seen(call.query.scopes):
            self._trial.stop_with(misses.needs_setup(call.query, self._cassette))
        if call.record.write and (neighbour := self._context.claim_write(call.query.identity)):
            self._trial.stop_with(misses.needs_setup(call.query, neighbour))
