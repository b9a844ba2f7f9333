"""Bring the backend to a trial's state: run `setup`, and make again the calls that the trial has only replayed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.pairs import LIVE, RECORDED
from replaybox._cassette.generated.rows import Thing, pair_things, things_in
from replaybox._cassette.generated.staleness import signs_of
from replaybox._cassette.history import START, History, Ledger
from replaybox._cassette.lines import Line
from replaybox._cassette.rules import Query
from replaybox._isolation.waiting import Waiter
from replaybox._trial.backend.capture import CannotGoOn, Capture
from replaybox._trial.backend.checker import Checker, Data, Writes, poll_pauses
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.backend.state_names import START_KIND
from replaybox._trial.backend.writer import store
from replaybox._trial.task_context import CannotCall
from replaybox._trial.tool_call import Step, ToolCall
from replaybox._values.diff import MISSING


class CatchUp:
    """Knows how far along a list of calls the backend is, and takes it further."""

    def __init__(self, session: BackendSession, capture: Capture, calls: list[ToolCall], writes: Writes) -> None:
        assert session.context.cassette
        self.checker = Checker(session, capture)
        self.has_begun = False
        self._trial, self._context, self._cassette = session.trial, session.context, session.context.cassette
        self._session = session
        self._capture = capture
        self._calls = calls
        self._writes = writes
        self._others_writes: Ledger | None = None
        self._awaited: set[ToolCall] = set()
        """Reads that the trial made live after a write. The backend may have needed time to come to their answers."""
        self.restart()

    def restart(self) -> None:
        """Begin again from `setup`, the next time that the backend is needed."""
        self.checker.forget_values()
        self._capture.state.forget()
        self.made: set[ToolCall] = set()
        """The calls that the backend has answered since `setup`."""
        self._is_set_up = self._is_start_checked = self._is_at_start = self._is_borrowed = False
        self._position = 0
        self._history = History()
        self._unverified: dict[Entry, tuple[ToolCall, Callable[[], set[str]]]] = {}
        """The replayed reads that the backend has not given again, each with the words of its answer."""
        self._unasked: dict[Entry, list[Thing]] = {}
        """Other trials' reads of an earlier state that show ids, and that could not be made without those trials."""
        vars(self).pop("_unseen", None)

    def lose_backend(self) -> None:
        """Another trial has used the backend since this one did."""
        self._awaited |= {call for call in self.made if call.after and not call.step}
        self.has_begun = False
        self.restart()

    def take_over(self, position: int) -> None:
        """Another trial has run `setup` and made the same calls as this one, up to the last write before `position`."""
        self.lose_backend()
        self.has_begun = self._is_set_up = self._is_borrowed = True
        for end in range(position, 0, -1):
            if self._calls[end - 1].record.write:
                self.made.update(self._calls[:end])
                self._is_start_checked = True
                break

    def has_writes_to_make(self, position: int) -> bool:
        return any(call.step and call not in self.made for call in self._calls[self._position : position])

    def others_writes(self) -> Ledger:
        """What earlier trials have left on a backend that cannot be reset."""
        if self._others_writes is None or not self.has_begun:
            self._others_writes = Ledger.of(self._context.writes_left())
        return self._others_writes

    async def advance(self, position: int, coming: Query, wait: Waiter) -> None:
        """Go through the calls before `position`, and get ready for the one that is coming."""
        context = self._context
        # With no setup, other tasks may have moved the backend on. That matters once a snapshot depends on it.
        start_matters = context.setup or not coming.rules.read_only or coming is SNAPSHOT
        start_matters = start_matters or START not in self._cassette.index.answers
        with self._trial.stopwatch.preparing():
            if not self._is_set_up:
                self.others_writes()
                self.has_begun = self._is_set_up = True
                await self._setup(wait)
            if context.snapshot and start_matters and not (self._is_start_checked or self.others_writes().total):
                await self._check_start(wait)
            while self._position < position:
                await self._go_through(self._calls[self._position], wait)
                self._position += 1
            await self._make_reads(coming, not coming.rules.read_only, wait)

    async def require_start(self, wait: Waiter) -> None:
        """See that a backend which `setup` has not reset is in the starting state all the same."""
        if not self._is_at_start:
            with self._trial.stopwatch.preparing():
                await self._check_start(wait)
            self._is_at_start = True

    def recognise_things(self, query: Query, live: Data) -> None:
        """Give the things in a new answer the ids that other lines, recorded in other states, have for them."""
        if query is SNAPSHOT or not (self._unseen or self._unasked):
            return
        generated = self.checker.generated
        generated.read_unchanged()
        things = things_in(query, live, self._cassette.index.tolerance(query.rules))
        if new := [thing for thing in things if thing.fields and not thing.is_paired(generated, LIVE)]:
            # A write's answer shows what it has just made, which no line of another state can know.
            lines = self._unasked | self._unseen if query.rules.read_only else self._unasked
            known = (thing for entry, things in lines.items() if entry.query.overlaps(query) for thing in things)
            pair_things(generated, query, new, known)

    async def _setup(self, wait: Waiter) -> None:
        with self._capture.identities.watching():
            await self._session.setup(wait)

    async def _check_start(self, wait: Waiter) -> None:
        self._is_start_checked = True
        live, hold = await self._capture.snapshot(wait), self._session.hold
        recorded = self._cassette.index.answers.get(START)
        if self._is_borrowed and not (recorded and self.checker.agree(SNAPSHOT, recorded.line.data(), live)):
            # The state may have moved by itself since the other trial's `setup`.
            await self._setup(wait)
            live = await self._capture.snapshot(wait)
        if recorded is None and hold.wants_repeat(START_KIND):
            await self._setup(wait)
            earlier, live = live, await self._capture.snapshot(wait)
            hold.note_repeat(START_KIND, is_same=self.checker.agree(SNAPSHOT, earlier, live))
        # A backend that needed a reset and has had none cannot say that the recorded start is out of date.
        if not (self._context.only_reads and (self._context.settings.setup or self._context.writes_left())):
            self.checker.renew(START, SNAPSHOT, None, live, self._writes)
        line = Line.of(live, code=self._context.fingerprints.stamp(None))
        self._require_same(store(self._cassette, START, None, line), SNAPSHOT, live)

    async def _go_through(self, call: ToolCall, wait: Waiter) -> None:
        entry, step = call.entry, call.step
        if step and not call.record.write:
            self._session.hold.keep()
        if entry and call not in self.made:
            if call in self._awaited and not step:
                await self._make_step(call, entry, None, wait)
            elif step is None and not self.others_writes().seen(call.query.scopes):
                self._unverified[entry] = call, cache(partial(_signs_in_answer, entry, call.query))
            elif step and self._context.setup:
                await self._make_reads(call.query, True, wait)
                await self._make_step(call, entry, step, wait)
        if step and isinstance(call.key, int):
            self._history.add_write(call.query, call.key)
        elif step:
            self._history.add_change(call.query, step.repeat)

    async def _make_step(self, call: ToolCall, entry: Entry, step: Step | None, wait: Waiter) -> None:
        checker, index, pauses = self.checker, self._cassette.index, poll_pauses()
        live = (await checker.ask(call, wait)).data
        while (found := checker.compare(entry, call.query, live, self._writes)) and not call.record.write:
            if (pause := next(pauses, None)) is None:
                break
            await wait.sleep(pause)
            live = (await checker.ask(call, wait)).data
        # A write can generate values that its answer hides, or shows bare, and that the state has in a volatile field.
        snapshot = step and index.answers.get(step.snapshot_key)
        if index.shared.volatile and self._context.snapshot and snapshot:
            checker.compare(snapshot, SNAPSHOT, await self._capture.snapshot(wait), self._writes)
        if found:
            self._require_same(entry, call.query, live)
        checker.note_confirmed(entry, call.tool)

    def _require_same(self, entry: Entry, query: Query, live: Data) -> None:
        if found := self.checker.compare(entry, query, live, self._writes):
            raise CannotGoOn(self.checker.drift(entry, query, live, self._writes, found))

    async def _make_reads(self, coming: Query, changes_state: bool, wait: Waiter) -> None:
        """Make the reads that a call may depend on, and those that could not be compared once it has been made."""
        index, signs = self._cassette.index, signs_of(coming.args) if self._unverified else set()
        for entry, (call, words) in list(self._unverified.items()):
            if changes_state or (signs and not signs.isdisjoint(words())) or index.hands_out_generated_values(entry):
                await self._verify(call, entry, wait)
                del self._unverified[entry]
        # One thing must have one id in every line that a later trial can be given together with the new one.
        for entry in self._reads_of_this_state():
            things = self._unseen.pop(entry)
            self.checker.generated.read_unchanged()
            if not all(thing.is_paired(self.checker.generated, RECORDED) for thing in things):
                self._unasked[entry] = things
                with suppress(CannotCall, CannotGoOn):
                    live = await self.checker.ask(self.checker.rebuild(entry), wait)
                    self.checker.compare(entry, entry.query, live.data, self._writes)
                    del self._unasked[entry]

    async def _verify(self, call: ToolCall, entry: Entry, wait: Waiter) -> None:
        checker = self.checker
        try:
            live = (await checker.ask(call, wait)).data
        except CannotGoOn as why:
            if why.stop.cause == "outage":
                raise
            self._session.hold.keep()
            checker.distrust(entry, [((), entry.line.data(), MISSING)], why.stop)
            return
        if found := checker.compare(entry, call.query, live, self._writes):
            self._session.hold.keep()
            checker.distrust(entry, found, checker.drift(entry, call.query, live, self._writes, found))
        else:
            checker.note_confirmed(entry, call.tool)

    def _reads_of_this_state(self) -> Iterator[Entry]:
        for entry in list(self._unseen):
            if entry.key == (entry.query.identity, self._history.seen(entry.query), 0):
                yield entry

    @cached_property
    def _unseen(self) -> dict[Entry, list[Thing]]:
        """The cassette's calls that show ids, and that have not been compared since `setup`."""
        index, found = self._cassette.index, {}
        for entry in index.entries if self._context.setup else ():
            has_volatile = index.shared.volatile or entry.query.rules.volatile
            if has_volatile and entry.query is not SNAPSHOT and index.hands_out_generated_values(entry):
                found[entry] = list(things_in(entry.query, entry.line.data(), index.tolerance(entry.query.rules)))
        return {entry: things for entry, things in found.items() if things}


def _signs_in_answer(entry: Entry, query: Query) -> set[str]:
    return signs_of(entry.line.data()) - signs_of(query.args)
