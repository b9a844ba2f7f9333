"""Give `verify` the backend as a recording trial has it, but with no agent."""

from collections.abc import Coroutine
from concurrent import futures
from contextlib import ExitStack
from typing import Any

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.generated.translation import Doubt
from replaybox._cassette.lines import Line
from replaybox._data.stops import Stop
from replaybox._errors import TrialStopped
from replaybox._isolation.background_loop import background_loop
from replaybox._isolation.waiting import BLOCKING, run_blocking
from replaybox._trial.backend.capture import CannotGoOn, Capture
from replaybox._trial.backend.checker import Checker, Data
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.task_context import CannotCall, TaskContext

_SHORTEST_SETUP = 120
_PLACE = ("tool", "args", "id", "after", "repeat", "awaited")
_KEPT = (*_PLACE, "given", "code", "folder", "stubs", "writes", "files", "attributes", "moved", "settled")
"""A line with a new answer keeps its place, what the call depends on, and what else the call does."""


class Failed(Exception):
    """The backend gave no answer. That is an outage, and never drift."""


class Stuck(Failed):
    """The call is still running, so nothing more can be asked."""


class VerifySession(ExitStack):
    """Holds the backend for one cassette, and asks it on another thread so that a call can be left behind."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__()
        assert context.cassette
        self._index = context.cassette.index
        self._trial = trial = RunningTrial(context)
        trial.loop = background_loop("agents").loop
        self._session = BackendSession(trial, context, trial.local_effects)
        self._capture = Capture(self._session)
        self._checker = Checker(self._session, self._capture)
        self._thread = futures.ThreadPoolExecutor(1)
        self._limit = trial.settings.timeout
        self._hook_limit = self._limit and max(self._limit, _SHORTEST_SETUP)
        self.callback(self._session.leave)
        self.callback(trial.close)
        self.enter_context(trial.entered())
        self.callback(self._thread.shutdown, wait=False)

    def set_up(self) -> None:
        self._live(self._session.take(BLOCKING), None)
        self._live(self._session.setup(BLOCKING), self._hook_limit)
        self._checker.forget_values()

    def ask(self, entry: Entry) -> Data:
        if entry.line.folder and entry.line.folder != self._trial.folder.digest():
            raise CannotCall("it was recorded with files that only the agent makes in trial.dir")
        if entry.query is not SNAPSHOT:
            return self._live(self._checker.ask(self._checker.rebuild(entry), BLOCKING), self._limit).data
        if self._trial.settings.snapshot is None:
            raise CannotCall("the suite no longer has a `snapshot`")
        return self._live(self._capture.snapshot(BLOCKING), self._hook_limit)

    def differences(self, entry: Entry, live: Data) -> list[Difference]:
        """Learns today's generated values on the way."""
        if not entry.line.same_as:
            return self._checker.compare(entry, entry.query, live, {})
        # The answer is another write's, and echoes that one's ignored values, or those of the writes before it.
        writes = {step.key: step.query for step in entry.ancestors()}
        return self._checker.compare(self._index.steps[entry.line.same_as], entry.query, live, writes)

    def advice(self, entry: Entry, live: Data, found: list[Difference]) -> str:
        return self._checker.drift(entry, entry.query, live, {}, found).advice

    def distrust(self, entry: Entry, found: list[Difference]) -> None:
        """Send no call that carries what this read no longer gives: a complaint would pass for that call's answer."""
        self._checker.distrust(entry, found, Stop("drift", f"line {entry.number} has drifted"))

    def replacement(self, entry: Entry, live: Data) -> Line | None:
        """The line with this answer, but with the generated values that the other lines know."""
        try:
            data = self._checker.recorded_form(entry.query, live)
        except Doubt:
            return None
        return Line.of(data, **{name: getattr(entry.line, name) for name in _KEPT})

    def _live[T](self, work: Coroutine[Any, Any, T], limit: float | None) -> T:
        trial = self._trial
        result = self._thread.submit(run_blocking, work)
        if not futures.wait([result], limit).done:
            raise Stuck(f"outage: a call did not return in {limit:g} s")
        try:
            return result.result()
        except CannotGoOn as why:
            message = trial.secrets.conceal(why.stop.message.partition("\n")[0])
            if why.stop.cause == "outage":
                raise Failed(f"outage: {message}") from None
            raise CannotCall(f"{message} ({why.stop.advice})" if why.stop.advice else message) from None
        except TrialStopped as stop:
            if trial.fault:
                raise trial.fault from trial.fault.__cause__
            trial.stopped = None  # One failed read says nothing against the next.
            raise Failed(f"outage: {str(stop).splitlines()[0]}") from None
