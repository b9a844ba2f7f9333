"""Answer a call that the cassette lacks, by bringing the real backend to the trial's state and asking it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from replaybox._cassette.history import START, Key, Ledger, ReadKey
from replaybox._cassette.index import Entry
from replaybox._cassette.lines import Line, step_id
from replaybox._cassette.secrets import MARK
from replaybox._cassette.volatile import Ambiguous, Clash
from replaybox._sandbox import misses
from replaybox._sandbox.backend import Unavailable
from replaybox._sandbox.call_order import Ticket
from replaybox._sandbox.capture import Capture
from replaybox._sandbox.catch_up import CatchUp
from replaybox._sandbox.player import Player
from replaybox._sandbox.request import Request, Step
from replaybox._sandbox.visit import Visit
from replaybox._sandbox.waiting import Waiter

if TYPE_CHECKING:
    from replaybox._sandbox.world import World


class Recorder:
    def __init__(self, world: World, player: Player, visit: Visit) -> None:
        self.in_flight: list[Ticket] = []
        self._world = world
        self._player = player
        self._cassette = player.cassette
        self._visit = visit
        self._capture = Capture(world, visit)
        self._catch_up = CatchUp(world, player, self._capture)
        self._translation = self._catch_up.translation
        self._backlog: list[Request] = []
        """Writes, changed reads, and reads that handed out generated values."""
        self._caught_up = 0
        self._set_up = False
        self._start_checked = False
        self._others_writes: Ledger | None = None
        """With no `setup`: what earlier trials left on the backend."""

    def note_replayed(self, request: Request) -> None:
        """Remember what the backend will have to go through if the trial goes live."""
        assert request.entry
        if request.step or self._cassette.index.hands_out_generated_values(request.entry):
            self._backlog.append(request)

    def enqueue(self, request: Request | None) -> Ticket:
        """Fix a live call's place in the order. Called under the world's lock, as the call arrives."""
        ticket = Ticket(request is None or request.call.write, self.in_flight, len(self._backlog))
        self.in_flight.append(ticket)
        if request and request.call.write:
            self._backlog.append(request)
        elif request:
            self._player.polling_live.add(cast(ReadKey, request.key)[:2])
        return ticket

    async def answer(self, request: Request, ticket: Ticket, wait: Waiter) -> None:
        try:
            await self._take_backend(ticket, wait)
            # Whoever had the backend before may have recorded this very call.
            if entry := self._cassette.index.answers.get(request.key):
                self._serve_known(request, entry)
                return
            self._refuse_without_setup(request)
            await self._prepare(ticket, wait)
            ticket.mark_prepared()
            await self._record(request, ticket, wait)
        except Unavailable as why:
            self._world.stop("miss", f"{request.tool.name} cannot go live: {why}")
        except Ambiguous as why:
            self._stop_as_ambiguous(request.tool.name, why)
        except BaseException as error:
            self._give_up(request, error)
            raise
        finally:
            self._finish(ticket)

    async def complete_snapshots(self, wait: Waiter) -> None:
        """Take the snapshots of the trial's start and end, if they are unknown and can be had."""
        world = self._world
        with world.lock:
            key, step = self._player.history.snapshot_key(), self._player.tip
            if world.unrecorded.stubs_with_effects or all(map(self._cassette.index.answers.get, (START, key))):
                return
            ticket = self.enqueue(None)
        try:
            await self._take_backend(ticket, wait)
            if not all(map(self._cassette.index.answers.get, (START, key))) and self._backend_is_ours():
                await self._prepare(ticket, wait)
                await self._record_snapshot(key, step, wait)
        except (Unavailable, Ambiguous) as why:
            self._stop_as_ambiguous("the snapshot", why)
        finally:
            self._finish(ticket)

    async def _take_backend(self, ticket: Ticket, wait: Waiter) -> None:
        await ticket.wait_for_turn(wait)
        if self._caught_up < ticket.backlog:
            await ticket.wait_for_turn(wait, exclusive=True)
        self._world.check()
        if not self._visit.holds_backend:
            await self._visit.take(wait)
            self._cassette.refresh()

    def _finish(self, ticket: Ticket) -> None:
        with self._world.lock:
            self.in_flight.remove(ticket)
            if not (self._set_up or self.in_flight or self._world.reserved):
                self._visit.give_back()
        ticket.mark_done()

    def _serve_known(self, request: Request, entry: Entry) -> None:
        with self._world.lock:
            if not request.call.write:
                self._player.polling_live.discard(cast(ReadKey, request.key)[:2])
            self._world.serve(request, entry, "cassette")
            if not request.call.write:
                self.note_replayed(request)

    def _give_up(self, request: Request, error: BaseException) -> None:
        """The call was cancelled or interrupted."""
        if request.entry is not None:
            return
        if request.call.write:
            message = f"{request.tool.name} was cut off by {type(error).__name__}, so it may or may not have happened"
            self._world.note_stop(misses.Stop("outage", message))
        elif not request.tool.quiet:
            with self._world.lock:
                self._player.history.forget_read(cast(ReadKey, request.key))

    def _stop_as_ambiguous(self, subject: str, why: Exception) -> None:
        cause: misses.Cause = "miss" if isinstance(why, Clash | Unavailable) else "drift"
        fix = "\n\nA `setup` that also resets the backend's counters leaves nothing to translate."
        self._world.stop(cause, f"{subject} cannot be recorded truly: {why}{fix * isinstance(why, Ambiguous)}")

    # With no setup

    def _backend_is_ours(self) -> bool:
        """Whether the backend holds no writes but this trial's."""
        return bool(self._world.stage.setup) or not self._writes_of_others().total

    def _writes_of_others(self) -> Ledger:
        if self._others_writes is None or not self._set_up:
            self._others_writes = Ledger()
            for query in self._cassette.index.writes.values():
                self._others_writes.add(query.scopes, 1)
        return self._others_writes

    def _only_fetches_secret(self, request: Request) -> bool:
        """A read that no write has touched can be made again, to learn the value behind its placeholder."""
        assert request.entry
        is_untouched = request.step is None and not self._writes_of_others().seen(request.query.scopes)
        return is_untouched and MARK.encode() in request.entry.line.text()

    def _refuse_without_setup(self, request: Request) -> None:
        world = self._world
        if world.stage.setup:
            return
        if self._writes_of_others().seen(request.query.scopes):
            world.stop_with(misses.needs_setup(request, self._cassette))
        for neighbour in world.stage.neighbours() if request.call.write else ():
            if request.query.identity in neighbour.index.writes:
                world.stop_with(misses.needs_setup(request, neighbour))

    # Preparing the backend

    async def _prepare(self, ticket: Ticket, wait: Waiter) -> None:
        stage = self._world.stage
        if self._set_up and self._caught_up >= ticket.backlog and (self._start_checked or not stage.snapshot):
            return
        with self._world.stopwatch.preparing():
            if not self._set_up:
                self._writes_of_others()
                self._set_up = True
                await self._visit.setup(wait)
            # With no setup, other tasks may have moved the backend on. That matters once a snapshot depends on it.
            matters = stage.setup or ticket.write or START not in self._cassette.index.answers
            if stage.snapshot and matters and not self._start_checked and self._backend_is_ours():
                self._start_checked = True
                await self._check_start(wait)
            while self._caught_up < ticket.backlog:
                request = self._backlog[self._caught_up]
                if not (request.step and request.step.applied) and (stage.setup or self._only_fetches_secret(request)):
                    await self._catch_up.repeat(request, wait)
                self._caught_up += 1

    async def _check_start(self, wait: Waiter) -> None:
        live = await self._capture.snapshot(wait)
        entry = self._store(START, None, Line.of(live))
        if found := self._translation.reconcile(entry.line.data(), live, self._cassette.index.volatile, ""):
            self._world.stop_with(misses.drift("the snapshot at the start", entry, found, self._cassette))

    # Recording

    async def _record(self, request: Request, ticket: Ticket, wait: Waiter) -> None:
        world, query, step = self._world, request.query, request.step
        arguments = self._catch_up.live_arguments(request)
        fields: dict[str, Any] = {"tool": query.tool, "args": query.args}
        if step is None:
            fields["repeat"] = cast(ReadKey, request.key)[2]
        else:
            with self._cassette.writing():
                lines = self._lines_for_history(request.after)
                after = request.after.id if request.after else ""
                fields["id"] = step_id(after, query.tool, query.args)
                self._cassette.append([*lines, Line(**fields, after=after, started=True)])
            step.applied = True
        request.call.source = "live"
        live, awaited = await self._capture.answer(request, arguments, wait)
        if request.read_folder:
            fields["folder"] = world.folder.digest()
        for stub in request.stubs:
            paths = world.secrets.conceal(["/".join(scope) for scope in stub.scopes])
            fields.setdefault("stubs", {}).setdefault(stub.tool, []).extend(paths)
        about = self._translation.subject_of_answer(query) if self._translation.is_needed else ""
        line = Line.of(self._translation.to_recorded(live, about), awaited=awaited, **fields)
        entry = self._store(request.key, request.after, line)
        if entry.line is line:
            world.new_calls += not request.tool.quiet
        elif step and (found := self._catch_up.reconcile(request, entry, live)):
            world.stop_with(misses.drift(str(request.call), entry, found, self._cassette))
        with world.lock:
            if step is None and entry.line is not line:
                self._player.polling_live.discard(cast(ReadKey, request.key)[:2])
            world.serve(request, entry, "live")
            moved = request.step if step or self.in_flight == [ticket] else None
            if request.step:
                request.step.applied = True
        if world.stage.snapshot and moved and (step or moved.parent is request.after) and self._backend_is_ours():
            with world.stopwatch.preparing():
                await self._record_snapshot(moved.snapshot_key, moved, wait)

    async def _record_snapshot(self, key: Key, step: Step | None, wait: Waiter) -> None:
        if self._world.stage.snapshot and key not in self._cassette.index.answers:
            live = await self._capture.snapshot(wait)
            self._store(key, step, Line.of(self._translation.to_recorded(live, "")))

    def _store(self, key: Key, after: Step | None, line: Line) -> Entry:
        """Add an answer unless one is there by now, and return the one that holds the key."""
        with self._cassette.writing():
            if key not in self._cassette.index.answers:
                lines = self._lines_for_history(after)
                line.after = after.id if after else ""
                self._cassette.append([*lines, line])
            return self._cassette.index.answers[key]

    def _lines_for_history(self, step: Step | None) -> list[Line]:
        """Name the steps up to `step`, and return lines for those that the cassette has not seen in this order."""
        unnamed = []
        while step is not None and not step.id:
            unnamed.append(step)
            step = step.parent
        lines = []
        for step in reversed(unnamed):
            request, after = step.request, step.parent.id if step.parent else ""
            assert request.entry
            query, answered = request.query, request.entry.line
            if not request.call.write:
                line = Line(tool=query.tool, args=query.args, after=after, changed=True, repeat=step.repeat)
            elif (answered.after, answered.args) != (after, query.args):
                line = Line(tool=query.tool, args=query.args, after=after, same_as=answered.id)
            else:
                step.id = answered.id
                continue
            step.id = line.id = step_id(after, query.tool, query.args, line.same_as or f"changed at {line.repeat}")
            if line.id not in self._cassette.index.steps:
                lines.append(line)
        return lines
