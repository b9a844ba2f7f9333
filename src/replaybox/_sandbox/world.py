"""One trial's world. Every call ends up here, and here it is decided: replay, live or miss."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Raw

from replaybox._cassette.codec import Json, describe
from replaybox._cassette.echo import AmbiguousEcho
from replaybox._cassette.history import START, Key, Ledger
from replaybox._cassette.index import Entry
from replaybox._cassette.lines import NOTHING, Answer, to_json
from replaybox._cassette.rules import Query, Rules
from replaybox._cassette.volatile import Clash
from replaybox._errors import SandboxError, TrialStopped
from replaybox._files import shown
from replaybox._sandbox import misses
from replaybox._sandbox.capture import TRIAL_DIR
from replaybox._sandbox.clock import frozen
from replaybox._sandbox.context import place
from replaybox._sandbox.folder import TrialFolder
from replaybox._sandbox.misses import Cause, Stop
from replaybox._sandbox.outage import outage_in
from replaybox._sandbox.outcome import State
from replaybox._sandbox.player import Player
from replaybox._sandbox.recorder import Recorder
from replaybox._sandbox.request import Request, encode_arguments, open_answer
from replaybox._sandbox.script import Script
from replaybox._sandbox.stage import Stage
from replaybox._sandbox.stopwatch import Stopwatch
from replaybox._sandbox.tool import Arguments, Invoke, Tool, any_tool_blocks
from replaybox._sandbox.transcript import Call, Event, Source
from replaybox._sandbox.trial import Trial, copy_state
from replaybox._sandbox.visit import Reply, Visit
from replaybox._sandbox.waiting import AWAITING, BLOCKING, Signal, Waiter, run_blocking, running_loop

if TYPE_CHECKING:
    from replaybox._sandbox.call_order import Ticket

__all__ = ["Script", "World"]

_REFUSALS_BEFORE_PARKING = 1000


class World:
    def __init__(self, stage: Stage, index: int = 0, script: Script | None = None) -> None:
        self.stage = stage
        self.mode = stage.mode
        self.settings = stage.settings
        self.secrets = stage.secrets
        self.cassette = stage.cassette
        self.script = script
        self.transcript: list[Event] = []
        self.folder = TrialFolder(stage.task.files)
        self.trial = Trial(stage.task, index, self.folder, self.transcript)
        self.stopwatch = Stopwatch(stage.settings.timeout)
        self.lock = threading.RLock()
        self.thread = threading.get_ident()
        self.loop = running_loop()

        self.running = True
        self.stopped: Stop | None = None
        self.fault: SandboxError | None = None
        """A mistake in the suite. It is no verdict: it ends the run."""
        self.on_defiance: Callable[[], None] | None = None
        """Called on the agent's thread when it keeps catching the stop and calling again."""
        self.reserved = False
        self.new_calls: list[Call] = []
        self.local_calls = (0, 0)
        """How many `always_run` and stub calls have begun, and how many have ended."""
        self.stubs_with_effects: list[Query] = []
        self.backend_failures: list[BaseException] = []
        """In live mode, the failed requests that were passed on to the agent."""

        self.exchanges: list[Json] = []
        self.model_name: str | None = None
        self.model_outage: str | None = None
        self.tokens = {"input": 0, "output": 0}
        self.extras: dict[Any, Any] = {}
        """Per-trial state of the HTTP and MCP layers."""

        self.player = stage.cassette and Player(stage.cassette, stage.secrets)
        self._visit = None if self.mode == "replay" else Visit(self)
        self._recorder = Recorder(self, self.player, self._visit) if self.player and self._visit else None
        self._tools: dict[str, Tool] = {}
        self._stubbed = Ledger()
        self._calls = 0
        self._refusals = 0
        self._live_snapshots: list[Raw] = []
        self._closers: list[Callable[[], object]] = []

    # The life of a trial

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Run the enclosed code as this trial's agent."""
        outer = place.get()
        with frozen(self.stage.clock) if self.stage.clock else nullcontext():
            place.set(self)
            try:
                yield
            finally:
                place.set(outer)  # Not `reset`: a pytest fixture may leave in another context than it entered.

    async def begin(self, wait: Waiter) -> None:
        if self._visit is None:
            return
        # A sync tool cannot wait for the backend on a loop that the holder needs, so its trial waits up front.
        self.reserved = self.mode == "live" or (not wait.blocks and any_tool_blocks())
        if self.reserved:
            await self._visit.take(wait)
            if self.cassette:
                self.cassette.refresh()
        if self.mode == "live":
            with self.stopwatch.preparing():
                await self._visit.setup(wait)
            await self.take_snapshot(wait)

    async def take_snapshot(self, wait: Waiter) -> None:
        """Make sure, where the mode allows, that the present state is known."""
        if self._visit is None or self.stage.snapshot is None:
            return
        if self._recorder:
            await self._recorder.complete_snapshots(wait)
            return
        with self.stopwatch.preparing():
            state = describe(await self._visit.snapshot(wait))
        self._live_snapshots[1:] = [Raw(to_json(self.secrets.conceal(state)))]

    def states(self) -> tuple[State, State]:
        """The world at the trial's start, and now."""
        task, used = self.stage.task, self.trial._state
        (first_files, first_tables), (files, tables) = self.folder.initial(), self.folder.capture()
        first = {**first_tables, **copy_state(task.state)}
        last = {**tables, **(copy_state(task.state) if used is None else used)}
        with self.lock:
            start, why_no_start = self._snapshot(at_start=True)
            end, why_no_end = self._snapshot(at_start=False)
        return State(start, first, first_files, why_no_start), State(end, last, files, why_no_end)

    def on_close(self, callback: Callable[[], object]) -> None:
        self._closers.append(callback)

    def close(self) -> tuple[State, State]:
        """End the trial and return its `states`. Whatever it left running gets no more answers."""
        with self.lock:
            self.running = False
        try:
            while self._closers:
                self._closers.pop()()
            return self.states()
        finally:
            if self._visit:
                self._visit.leave()
            self.folder.remove()

    @property
    def rules_in_use(self) -> dict[str, Rules]:
        return {name: tool.rules for name, tool in self._tools.items()}

    @property
    def is_backstage(self) -> bool:
        """Whether `setup`, `snapshot` or a real tool is running."""
        return self._visit is not None and self._visit.is_busy

    def waiting(self) -> AbstractContextManager[None]:
        return self.stopwatch.paused()

    # Stopping

    def check(self) -> None:
        if self.stopped or self.fault or not self.running:
            self._refusals += 1
            if self._refusals > _REFUSALS_BEFORE_PARKING and self.on_defiance:
                self.on_defiance()
            reason = self.fault or (self.stopped and self.stopped.message) or "this trial is over"
            raise TrialStopped(str(reason))

    def stop(self, cause: Cause, message: str) -> NoReturn:
        self.stop_with(Stop(cause, message))

    def stop_with(self, stop: Stop) -> NoReturn:
        self.note_stop(stop)
        raise TrialStopped(self.secrets.conceal(stop.message))

    def note_stop(self, stop: Stop) -> None:
        """The first reason stands: later ones follow from it."""
        with self.lock:
            if self.running and self.stopped is None:
                self.stopped = Stop(stop.cause, self.secrets.conceal(stop.message), stop.advice, stop.recordable)

    def fail(self, error: SandboxError) -> NoReturn:
        self.note_fault(error)
        raise TrialStopped(str(error))

    def note_fault(self, error: SandboxError) -> None:
        error.args = (self.secrets.conceal(str(error)),)
        self.fault = self.fault or error

    def check_time(self) -> bool:
        """Stop the trial if it has run out of time, and say whether it has."""
        if self.stopwatch.overdue():
            self.note_stop(self._limit("timeout", f"timed out after {self.settings.timeout:g} s"))
        elif self.stopwatch.preparation_overdue():
            self.note_stop(Stop("outage", "`setup`, `snapshot` or catching up did not finish in time"))
        else:
            return False
        return True

    def _limit(self, cause: Cause, message: str) -> Stop:
        holding = self.player and self.player.holding
        return misses.held_answer(holding, message) if holding else Stop(cause, message)

    # Calls

    def call(self, tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
        request = Request(tool, arguments, invoke, False)
        if not tool.recorded or self.mode == "live":
            return _deliver(*run_blocking(self._run_unrecorded(request, BLOCKING)))
        if (ticket := self._arrive(request)) and self._recorder:
            run_blocking(self._guarded(self._recorder.answer(request, ticket, BLOCKING)))
        return _deliver(*self._open(request))

    async def acall(self, tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
        if self.on_defiance and self._refusals >= _REFUSALS_BEFORE_PARKING:
            await AWAITING.until(Signal())  # For ever, which leaves the loop to the other trials.
        request = Request(tool, arguments, invoke, True)
        if not tool.recorded or self.mode == "live":
            return _deliver(*await self._run_unrecorded(request, AWAITING))
        if (ticket := self._arrive(request)) and self._recorder:
            await self._guarded(self._recorder.answer(request, ticket, AWAITING))
        return _deliver(*self._open(request))

    def serve(self, request: Request, entry: Entry, source: Source) -> None:
        """Answer a call from a line of the cassette. Under the lock."""
        assert self.player and self.cassette
        if entry.rival:
            self.stop_with(misses.rival_answers(entry, self.cassette))
        try:
            answer = self.player.accept(request, entry)
        except Clash as why:
            self.stop("miss", f"{request.call} would repeat a generated id: {why}")
        except AmbiguousEcho as which:
            self.stop("miss", f"the answer to {request.call} echoes {which}, and there is no telling which")
        request.call.answer = self._with_folder(answer) if self.folder.created else answer
        request.call.source = source

    def note_recorded(self, call: Call) -> None:
        self.new_calls.append(call)

    def folder_text(self) -> bytes:
        """`trial.dir` as it appears inside JSON text."""
        return to_json(str(self.folder.path))[1:-1]

    def _arrive(self, request: Request) -> Ticket | None:
        """Answer from the cassette, or return the call's place among the live ones, or stop the trial."""
        tool, player = request.tool, self.player
        self.check()
        if player is None:
            self.fail(self.stage.no_cassette())
        try:
            args = matched = encode_arguments(tool, request.arguments)
            if self.folder.created:
                matched = encode_arguments(tool, self.folder.portable(request.arguments))
            if self._tools.get(tool.name) is not tool:
                self._meet(tool)
            query = player.ask(request, matched)
        except SandboxError as error:
            self.fail(error)
        with self.lock:
            self._admit(request, args)
            if self.stubs_with_effects:
                self._refuse_after_stub(query)
            if player.cassette.unusable:
                self.stop("miss", player.cassette.unusable)
            if self._recorder:
                request.loop = running_loop()
            if entry := player.arrive(request):
                self.serve(request, entry, "cassette")
                if self._recorder:
                    self._recorder.note_replayed(request)
                return None
            if self._recorder is None:
                self.stop_with(misses.unknown_call(request, player.cassette))
            return self._recorder.enqueue(request)

    def _admit(self, request: Request, args: dict[str, Json]) -> None:
        """Enter a call in the transcript and hold it to the trial's limits. Under the lock."""
        tool = request.tool
        self.check()
        request.call = Call(tool.name, args, "miss", not tool.rules.read_only)
        if not tool.quiet:
            self.transcript.append(request.call)
            self._calls += 1
            if (most := self.settings.max_calls) is not None and self._calls > most:
                self.stop_with(self._limit("max-calls", f"made more than {most} calls"))
        if self.stopwatch.overdue():
            self.check_time()
            self.check()

    def _meet(self, tool: Tool) -> None:
        namesake = self._tools.setdefault(tool.name, tool)
        if namesake.rules.source != tool.rules.source:
            sources = " and ".join(each.rules.source or "a server's" for each in (namesake, tool))
            raise SandboxError(f"Two tools are named {tool.name!r}: {sources}. Give one of them a `name=`.")
        if self.cassette and self.cassette.in_use.get(tool.name) != tool.rules:
            self.cassette.use(tool.name, tool.rules)
        self._tools[tool.name] = tool

    def _refuse_after_stub(self, query: Query) -> None:
        if self._stubbed.seen(query.scopes):
            self.stop_with(misses.after_stub(query, next(filter(query.overlaps, self.stubs_with_effects))))

    async def _guarded(self, step: Any) -> None:
        """A full disk or a cassette damaged meanwhile is our error, not a tool's answer for the agent to handle."""
        try:
            await step
        except SandboxError as error:
            self.fail(error)
        self.check()

    def _open(self, request: Request) -> tuple[Any, BaseException | None]:
        assert request.call.answer and request.entry and self.cassette
        try:
            return open_answer(request.call.answer)
        except (SandboxError, ValueError, TypeError, RecursionError) as error:
            where = f"{shown(self.cassette.file.path)} line {request.entry.number}"
            self.fail(SandboxError(f"{where}: the answer of {request.tool.name} cannot be replayed: {error}"))

    async def _run_unrecorded(self, request: Request, wait: Waiter) -> tuple[Any, BaseException | None]:
        """A stub, an `always_run` tool, or any tool in live mode."""
        tool = request.tool
        args = describe({name: value for name, value in request.arguments.items() if name not in tool.hidden})
        with self.lock:
            self._tools.setdefault(tool.name, tool)
            self._admit(request, args)
            query = Query(tool.name, args, tool.rules) if tool.is_stub or self.stubs_with_effects else None
            if query and tool.recorded:
                self._refuse_after_stub(query)
            elif query and tool.is_stub and request.call.write and tool.rules.scope:
                self.stubs_with_effects.append(query)
                self._stubbed.add(query.scopes, 1)
        request.call.source = "live" if tool.recorded else "stub" if tool.is_stub else "always_run"
        reply = await (self._run_live(request, wait) if tool.recorded else self._run_locally(request, wait))
        request.call.answer = Answer.of(reply.data(describe), awaited=reply.awaited)
        return reply.opened()

    async def _run_live(self, request: Request, wait: Waiter) -> Reply:
        assert self._visit
        request.loop = running_loop()
        reply = await self._visit.perform(request, request.arguments, wait)
        if reply.error and outage_in(reply.error):
            self.backend_failures.append(reply.error)
        self.check()
        return reply

    async def _run_locally(self, request: Request, wait: Waiter) -> Reply:
        tool = request.tool
        with self.lock:
            self.local_calls = (self.local_calls[0] + 1, self.local_calls[1])
        try:
            result = tool.stub_answer(request.arguments) if tool.is_stub else request.invoke(request.arguments)
            return Reply(await wait.settle(result, self.loop) if request.awaited or tool.is_stub else result)
        except Exception as error:
            return Reply(error=error)
        finally:
            with self.lock:
                self.local_calls = (self.local_calls[0], self.local_calls[1] + 1)

    def _with_folder(self, answer: Answer) -> Answer:
        parts = {part: getattr(answer, part) for part in ("result", "yields", "error", "snapshot")}
        swapped = {part: Raw(bytes(raw).replace(TRIAL_DIR, self.folder_text())) for part, raw in parts.items() if raw}
        return Answer(**swapped, awaited=answer.awaited)

    def _snapshot(self, *, at_start: bool) -> tuple[Raw, str]:
        """A snapshot, or why there is none."""
        if self.stage.snapshot is None:
            return NOTHING, ""
        if self.stubs_with_effects and not at_start:
            return NOTHING, misses.no_true_snapshot(self.stubs_with_effects[0].tool)
        if self.player is None:
            taken = self._live_snapshots[0:1] if at_start else self._live_snapshots[1:]
            return (taken[0], "") if taken else (NOTHING, "the trial was stopped before its snapshot")
        key: Key = START if at_start else self.player.history.snapshot_key()
        entry = self.player.cassette.index.answers.get(key)
        if entry is None:
            return NOTHING, misses.no_snapshot(None if at_start else self.player.tip, self.player.cassette)
        if entry.rival:
            return NOTHING, misses.rival_answers(entry, self.player.cassette).message
        self.player.used.add(entry)
        try:
            return (entry.line if at_start else self.player.answer(entry)).snapshot, ""
        except AmbiguousEcho as which:
            return NOTHING, f"the snapshot echoes {which}, and there is no telling which"


def _deliver(value: Any, error: BaseException | None) -> Any:
    if error is not None:
        raise error
    return value
