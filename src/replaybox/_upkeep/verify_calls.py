"""Make recorded calls on the live backend, as a recording trial would, but with no agent."""

from collections.abc import Coroutine
from concurrent import futures
from contextlib import ExitStack
from typing import Any, TypeVar

from replaybox._cassette.echo import AmbiguousEcho, Glossary
from replaybox._cassette.index import SNAPSHOT, Entry
from replaybox._cassette.lines import Line
from replaybox._cassette.volatile import Ambiguous, Difference
from replaybox._errors import TrialStopped
from replaybox._isolation.background_loop import background_loop
from replaybox._isolation.waiting import BLOCKING, run_blocking
from replaybox._trial.backend.capture import Capture
from replaybox._trial.backend.checker import Checker
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.task_context import CannotCall, TaskContext
from replaybox._values import Json

T = TypeVar("T")
Data = dict[str, Json]

_SHORTEST_SETUP = 120


class Failed(Exception):
    """The backend gave no answer. That is an outage, and never drift."""


class Stuck(Failed):
    """The call is still running, so nothing more can be asked."""


class Caller:
    """One stay on the backend, from `setup` on."""

    def __init__(self, task_context: TaskContext) -> None:
        self._trial = trial = RunningTrial(task_context)
        assert task_context.cassette
        trial.loop = background_loop("agents").loop
        self._visit = BackendSession(trial, task_context)
        self._cassette = task_context.cassette
        self._capture = Capture(trial, self._visit, trial.local_effects)
        self._checker = Checker(trial, task_context, self._cassette, self._capture)
        self._translation = self._checker.translation
        self._thread = futures.ThreadPoolExecutor(1)
        self._stay = ExitStack()

    def begin(self) -> None:
        limit = self._trial.settings.timeout
        self._stay.enter_context(self._trial.entered())
        self._live(self._visit.take(BLOCKING), None)
        self._live(self._visit.setup(BLOCKING), limit and max(limit, _SHORTEST_SETUP))

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._stay.close()
        self._trial.close()
        self._visit.leave()

    def ask(self, entry: Entry) -> Data:
        limit = self._trial.settings.timeout
        if entry.query is not SNAPSHOT:
            try:
                return self._live(self._checker.ask(self._checker.rebuild(entry), BLOCKING), limit).data
            except Ambiguous as error:
                raise CannotCall(str(error)) from None
        if self._trial.task_context.snapshot is None:
            raise CannotCall("the suite no longer has a `snapshot`")
        return self._live(self._capture.snapshot(BLOCKING), limit and max(limit, _SHORTEST_SETUP))

    def differences(self, entry: Entry, live: Data) -> list[Difference]:
        """Learns today's generated values on the way."""
        index = self._cassette.index
        if not entry.line.same_as:
            return self._reconcile(entry, entry.line.data(), live)
        # The answer is another write's, and echoes that one's ignored values, or those of the writes before it.
        source = index.steps[entry.line.same_as]
        try:
            retold = Glossary(lambda: index.existing).retell(source.line.data(), (source.query, entry.query))
            if not self._reconcile(entry, retold, live):
                return []
            writes = {step.key: step.query for step in entry.ancestors()}
            return self._reconcile(entry, index.reworded(source, writes, entry.query), live)
        except AmbiguousEcho:
            return self._reconcile(entry, source.line.data(), live)

    def replacement(self, entry: Entry, live: Data) -> Line | None:
        """The line with this answer, but with the generated values that the other lines know."""
        line = entry.line
        try:
            data = self._translation.to_recorded(live, self._translation.subject_of_answer(entry.query))
        except Ambiguous:
            return None
        place = {name: getattr(line, name) for name in ("tool", "args", "id", "after", "repeat", "awaited", "stubs")}
        return Line.of(data, **place)

    def _reconcile(self, entry: Entry, recorded: Data, live: Data) -> list[Difference]:
        return self._checker.compare(entry.query, recorded, live)

    def _live(self, work: Coroutine[Any, Any, T], limit: float | None) -> T:
        """On another thread, so that a call which never returns can be left behind."""
        trial = self._trial
        result = self._thread.submit(run_blocking, work)
        if not futures.wait([result], limit).done:
            raise Stuck(f"outage: a call did not return in {limit:g} s")
        try:
            return result.result()
        except TrialStopped as stop:
            if trial.fault:
                raise trial.fault from trial.fault.__cause__
            trial.stopped = None  # One failed read says nothing against the next.
            raise Failed(f"outage: {str(stop).splitlines()[0]}") from None
