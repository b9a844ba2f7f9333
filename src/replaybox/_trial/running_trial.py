"""One trial at run time: enter each call in the transcript, and offer it to the answerers in turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from math import inf
from typing import Any

from msgspec import Raw

from replaybox._cassette.lines import NOTHING, from_json, to_json
from replaybox._cassette.rules import Rules
from replaybox._copies.databases import Tables
from replaybox._copies.folder import TrialFolder
from replaybox._copies.local_state import LocalState
from replaybox._data.faults import PlacedFault
from replaybox._data.outcome import State
from replaybox._data.params import Params
from replaybox._data.stops import Cause, Stop
from replaybox._data.transcript import Call, Event
from replaybox._errors import SandboxError
from replaybox._isolation.callers import caller
from replaybox._isolation.clock import frozen
from replaybox._isolation.control import TrialControl
from replaybox._isolation.waiting import AWAITING, BLOCKING, Signal, run_blocking
from replaybox._redaction.secrets import MARK
from replaybox._trial import misses
from replaybox._trial.database import TrialDatabase
from replaybox._trial.earlier import EarlierTrial
from replaybox._trial.inputs.identity import Identities
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.modes import NoSnapshot, answering_for
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool import Arguments, Invoke, Tool, refuse_namesakes
from replaybox._trial.tool_call import Deferred, Reply, ToolCall, encode_arguments
from replaybox._trial.view import Trial


class RunningTrial(TrialControl):
    """Owns a trial's transcript and folder. What answers its calls depends on the mode, and is in `answering`."""

    def __init__(self, context: TaskContext, index: int = 0, earlier: EarlierTrial | None = None) -> None:
        super().__init__(context.mode, context.settings, context.secrets)
        self.has_guards = any(getattr(grader, "guard", False) for grader in context.task.graders)
        self.is_guarded = self.is_guarded or context.only_reads
        self.task_context = context
        self.cassette = context.cassette
        self.transcript: list[Event] = []
        self.folder = TrialFolder(context.task.files)
        self.view = Trial(context.task, index, context.start, self.folder, self.transcript)
        """What the agent is given."""
        self.local_effects = LocalEffects(self, self.view, self.folder)
        if context.cassette:
            self.local_effects.identities = Identities(self, context.cassette, context.fingerprints, self.folder)
            self.view._task_for = context.fingerprints.task_for
        self.answering = answering_for(self, context, self.local_effects, earlier)
        self.local_values: dict[TrialLocal[Any], Any] = {}
        self._tools: dict[str, Tool] = {}
        self._calls = 0
        self._most_calls = inf if self.settings.max_calls is None else self.settings.max_calls
        self._closers: list[Callable[[], object]] = []
        if context.database:
            self.view._database = TrialDatabase(self, context.database, context.clock)
            self.on_close(self.view._database.close)

    def vary(self, params: Params | None, fault: PlacedFault | None) -> None:
        """Give the trial its variant, before the agent starts."""
        if params:
            self.view._params = deepcopy(params)
        if fault:
            self.answering.put_first(fault)

    def call(self, tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
        call, found = self._offer(tool, arguments, invoke, False)
        return call.finish(found if isinstance(found, Reply) else run_blocking(found(BLOCKING)))

    async def acall(self, tool: Tool, arguments: Arguments, invoke: Invoke) -> Any:
        if self.is_defiant:
            await AWAITING.until(Signal())  # This waits for ever, which leaves the loop to the other trials.
        call, found = self._offer(tool, arguments, invoke, True)
        return call.finish(found if isinstance(found, Reply) else await found(AWAITING))

    def _offer(
        self, tool: Tool, arguments: Arguments, invoke: Invoke, awaited: bool
    ) -> tuple[ToolCall, Reply | Deferred]:
        self.check()
        try:
            if tool.recorded and self.mode != "live":
                encoded = encode_arguments(tool, arguments)
                if (namesake := self._tools.get(tool.name, tool)) is not tool:
                    refuse_namesakes(namesake, tool)
            else:
                encoded = tool.described(arguments)
            call = ToolCall(tool, arguments, encoded, invoke, awaited)
            with self.lock:
                self._admit(call)
                for answerer in self.answering.answerers:
                    if (found := answerer.offer(call)) is not None:
                        return call, found
        except SandboxError as error:
            self.fail(error)
        raise AssertionError("the last answerer of every chain answers or stops the trial")

    def _admit(self, call: ToolCall) -> None:
        """Enter a call in the transcript, and hold it to the trial's limits."""
        self.check()
        self._tools[call.tool.name] = call.tool
        if not call.tool.quiet:
            self.transcript.append(call.record)
            self._calls += 1
            if self._calls > self._most_calls:
                self.stop_with(self._at_limit("max-calls", f"made more than {self._most_calls} calls"))
        self.stop_if_overdue()

    def _at_limit(self, cause: Cause, message: str) -> Stop:
        return self.answering.excuse_for(message) or Stop(cause, message)

    @property
    def rules_in_use(self) -> dict[str, Rules]:
        return {name: tool.rules for name, tool in self._tools.items()}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Run the enclosed code as this trial's agent."""
        outer, clock = caller.get(), self.task_context.clock
        with frozen(clock) if clock else nullcontext():
            caller.set(self)
            try:
                yield
            finally:
                caller.set(outer)  # `reset` would fail for a pytest fixture that leaves in another context.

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
            self.answering.close()
            self.folder.remove()

    def states(self) -> tuple[State, State]:
        """What graders see of the trial's start, and of now: the snapshot, the local state and the files."""
        initial = self._state(*self.folder.initial(), None, at_start=True)
        final = self._state(*self.folder.capture(), self.view._state, at_start=False)
        return initial, final._replace(database=self.view._database.state()) if self.view._database else final

    def _state(self, files: dict[str, str | bytes], tables: Tables, used: Any, *, at_start: bool) -> State:
        local = self.task_context.start
        if tables or used is not None:
            local = LocalState(self.task_context.task.state if used is None else used, tables)
        if self.task_context.snapshot is None:
            return State(NOTHING, local, files)
        if (stubs := self.local_effects.stubbed_writes) and not at_start:
            return State(NOTHING, local, files, misses.no_true_snapshot(stubs[0].tool))
        try:
            with self.lock:
                snapshot = self.answering.snapshot(at_start=at_start)
        except NoSnapshot as why:
            return State(NOTHING, local, files, str(why), cause=why.cause)
        if MARK.encode() in bytes(snapshot):
            # A grader may check that the password which the agent set is the one that was stored.
            given = [event.encoded_args for event in self.transcript if isinstance(event, Call)]
            snapshot = Raw(to_json(self.secrets.reveal_only(from_json(snapshot), self.secrets.spelled_out(given))))
        return State(snapshot, local, files)


class TrialLocal[T]:
    """A value of which each trial has its own, made on first use. An integration keeps its state in one."""

    def __init__(self, make: Callable[[RunningTrial], T]) -> None:
        self._make = make

    def of(self, trial: RunningTrial) -> T:
        with trial.lock:
            if self not in trial.local_values:
                trial.local_values[self] = self._make(trial)
            value: T = trial.local_values[self]
        return value
