"""One trial's world. Every call ends up here, and here it is decided: replay, live or miss."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from math import inf
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from replaybox._cassette.codec import Json, describe
from replaybox._cassette.diff import differences
from replaybox._cassette.echo import AmbiguousEcho
from replaybox._cassette.index import Entry
from replaybox._cassette.lines import Answer, to_json
from replaybox._cassette.rules import Query, Rules
from replaybox._cassette.volatile import Clash
from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._sandbox import misses
from replaybox._sandbox.capture import TRIAL_DIR
from replaybox._sandbox.clock import frozen
from replaybox._sandbox.context import place
from replaybox._sandbox.folder import TrialFolder
from replaybox._sandbox.misses import Cause, Stop
from replaybox._sandbox.outage import Outage, causes, outage_in
from replaybox._sandbox.outcome import State
from replaybox._sandbox.player import Player
from replaybox._sandbox.recorder import Recorder
from replaybox._sandbox.request import Request, encode_arguments, open_answer
from replaybox._sandbox.script import Script
from replaybox._sandbox.stage import Stage
from replaybox._sandbox.states import initial_state, present_state
from replaybox._sandbox.stopping import Stoppable
from replaybox._sandbox.tool import Arguments, Invoke, Tool, any_tool_blocks, find_tool
from replaybox._sandbox.transcript import Call, Event, Source
from replaybox._sandbox.trial import Trial
from replaybox._sandbox.unrecorded import Unrecorded
from replaybox._sandbox.visit import Visit
from replaybox._sandbox.waiting import AWAITING, BLOCKING, Signal, Waiter, run_blocking, running_loop

if TYPE_CHECKING:
    from replaybox._sandbox.call_order import Ticket

__all__ = ["Script", "World"]


class World(Stoppable):
    def __init__(self, stage: Stage, index: int = 0, script: Script | None = None) -> None:
        super().__init__(stage.settings.timeout, stage.secrets)
        self.stage = stage
        self.mode = stage.mode
        self.settings = stage.settings
        self.cassette = stage.cassette
        self.script = script
        self.transcript: list[Event] = []
        self.folder = TrialFolder(stage.task.files)
        self.trial = Trial(stage.task, index, stage.start, self.folder, self.transcript)
        self.thread = threading.get_ident()
        self.loop = running_loop()
        self.reserved = False
        """Whether it took the backend at its start, rather than at its first unknown call."""
        self.new_calls = 0
        self.unrecorded = Unrecorded()
        self.live_snapshots: list[Raw] = []
        """In live mode: the first, and the latest."""

        self.exchanges: list[Json] = []
        self.model_name: str | None = None
        self.model_outage: str | None = None
        self.tokens = {"input": 0, "output": 0}
        self.extras: dict[Any, Any] = {}
        """Per-trial state of the HTTP and MCP layers."""

        may_poll_on = self.mode == "record" and stage.setup is not None
        self.player = Player(stage.cassette, stage.secrets, may_poll_on) if stage.cassette else None
        self.visit = None if self.mode == "replay" else Visit(self)
        self._recorder = Recorder(self, self.player, self.visit) if self.player and self.visit else None
        self._tools: dict[str, Tool] = {}
        self._calls = 0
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
        if self.visit is None:
            return
        # A sync tool cannot wait for the backend on a loop that the holder needs, so its trial waits up front.
        self.reserved = self.mode == "live" or (not wait.blocks and any_tool_blocks())
        if self.reserved:
            await self.visit.take(wait)
            if self.cassette:
                self.cassette.refresh()
        if self.mode == "live":
            with self.stopwatch.preparing():
                await self.visit.setup(wait)
            await self.take_snapshot(wait)

    async def take_snapshot(self, wait: Waiter) -> None:
        """Make sure, where the mode allows, that the present state is known."""
        if self.visit is None or self.stage.snapshot is None:
            return
        if self._recorder:
            await self._recorder.complete_snapshots(wait)
            return
        with self.stopwatch.preparing():
            state = describe(await self.visit.snapshot(wait))
        self.live_snapshots[1:] = [Raw(to_json(self.secrets.conceal(state)))]

    def states(self) -> tuple[State, State]:
        """The world at the trial's start, and now."""
        return initial_state(self), present_state(self)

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
            if self.visit:
                self.visit.leave()
            self.folder.remove()

    def outage_behind(self, error: BaseException | None) -> Stop | None:
        """The failed request to the model or the backend that explains why a trial went wrong, if one does."""
        if self.model_outage:
            return Stop("outage", f"the model's provider failed ({self.model_outage})")
        failures = self.unrecorded.backend_failures
        # An `Outage` among them is a 5xx or the like, for which the agent raises an error of its own.
        is_theirs = any(isinstance(failure, Outage) or (error and failure in causes(error)) for failure in failures)
        found = outage_in(error) if error and is_theirs else None
        return Stop("outage", f"the backend failed ({found})") if found else None

    @property
    def rules_in_use(self) -> dict[str, Rules]:
        return {name: tool.rules for name, tool in self._tools.items()}

    @property
    def is_backstage(self) -> bool:
        """Whether `setup`, `snapshot` or a real tool is running."""
        return self.visit is not None and self.visit.is_busy

    def _at_limit(self, cause: Cause, message: str) -> Stop:
        if self._recorder and self.visit and self.visit.seconds_unanswered() > (self.stopwatch.limit or inf) / 2:
            return Stop("outage", f"{message}, most of it waiting for a live call that has not answered")
        holding = self.player and self.player.holding
        return misses.held_answer(holding, message) if holding else Stop(cause, message)

    # Calls

    def call(self, tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
        request = Request(tool, arguments, invoke, False)
        if not tool.recorded or self.mode == "live":
            return _deliver(*run_blocking(self.unrecorded.run(self, request, BLOCKING)))
        if (ticket := self._arrive(request)) and self._recorder:
            run_blocking(self._guarded(self._recorder.answer(request, ticket, BLOCKING)))
        return _deliver(*self._open(request))

    async def acall(self, tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
        if self.is_defiant:
            await AWAITING.until(Signal())  # For ever, which leaves the loop to the other trials.
        request = Request(tool, arguments, invoke, True)
        if not tool.recorded or self.mode == "live":
            return _deliver(*await self.unrecorded.run(self, request, AWAITING))
        if (ticket := self._arrive(request)) and self._recorder:
            await self._guarded(self._recorder.answer(request, ticket, AWAITING))
        return _deliver(*self._open(request))

    def serve(self, request: Request, entry: Entry, source: Source) -> None:
        """Answer a call from a line of the cassette. Under the lock."""
        assert self.player and self.cassette
        if entry.rival:
            self.stop_with(misses.rival_answers(entry, self.cassette))
        line = entry.line
        if line.folder and line.folder != self.folder.digest():
            self.stop_with(misses.other_files(request.query, entry, self.cassette))
        if line.stubs:
            self.unrecorded.note_stubs(Query(name, {}, Rules(scope=tuple(paths))) for name, paths in line.stubs.items())
        try:
            answer = self.player.accept(request, entry)
        except Clash as why:
            self.stop("miss", f"{request.call} would repeat a generated id: {why}")
        except AmbiguousEcho as which:
            self.stop("miss", f"the answer to {request.call} echoes {which}, and there is no telling which")
        request.call.answer = self._with_folder(answer) if self.folder.created else answer
        request.call.source = source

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
            self.admit(request, args)
            if self.unrecorded.stubs_with_effects:
                self.unrecorded.refuse_after_stub(self, query)
            if player.cassette.unusable:
                self.stop("miss", player.cassette.unusable)
            if self._recorder:
                request.loop = running_loop()
            if entry := player.arrive(request):
                self.serve(request, entry, "cassette")
                if self._recorder:
                    self._recorder.note_replayed(request)
                else:
                    del request.invoke  # A write is kept to the trial's end, and this will never be needed.
                return None
            if self._recorder is None:
                self.stop_with(misses.unknown_call(request, player.cassette))
            return self._recorder.enqueue(request)

    def admit(self, request: Request, args: dict[str, Json]) -> None:
        """Enter a call in the transcript and hold it to the trial's limits. Under the lock."""
        tool = request.tool
        self.check()
        self._tools.setdefault(tool.name, tool)
        request.call = Call(tool.name, args, "miss", not tool.rules.read_only)
        if not tool.quiet:
            self.transcript.append(request.call)
            self._calls += 1
            if (most := self.settings.max_calls) is not None and self._calls > most:
                self.stop_with(self._at_limit("max-calls", f"made more than {most} calls"))
        if self.stopwatch.overdue():
            self.check_time()
            self.check()

    def _meet(self, tool: Tool) -> None:
        namesake = self._tools.setdefault(tool.name, tool)
        if namesake is tool and tool.owner and self.cassette:
            # `Users.get` must not be given what `Orders.get` answered in another trial.
            recorded = self.cassette.recorded_rules.get(tool.name)
            other = find_tool(tool.name, recorded)
            if other and recorded and other.rules.source == recorded.source and other.owner not in ("", tool.owner):
                namesake = other
        if namesake.rules.source != tool.rules.source:
            sources = " and ".join(each.rules.source or "a server's" for each in (namesake, tool))
            raise SandboxError(f"Two tools are named {tool.name!r}: {sources}. Give one of them a `name=`.")
        if differing := next(differences(namesake.bound_to or {}, tool.bound_to or {}), None):
            objects = f"two objects with different `{differing[0][0]}`"
            raise SandboxError(f"Two tools are named {tool.name!r}: methods of {objects}. Give one of them a `name=`.")
        if self.cassette and self.cassette.in_use.get(tool.name) != tool.rules:
            self.cassette.use(tool.name, tool.rules)
        self._tools[tool.name] = tool

    async def _guarded(self, step: Awaitable[None]) -> None:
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

    def _with_folder(self, answer: Answer) -> Answer:
        parts = {part: getattr(answer, part) for part in ("result", "yields", "error", "snapshot")}
        swapped = {part: Raw(bytes(raw).replace(TRIAL_DIR, self.folder_text())) for part, raw in parts.items() if raw}
        return Answer(**swapped, awaited=answer.awaited)


def _deliver(value: Any, error: BaseException | None) -> Any:
    if error is not None:
        raise error
    return value
