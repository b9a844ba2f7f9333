"""Make recorded calls on the live backend, as a recording trial would, but with no agent."""

from __future__ import annotations

from collections.abc import Coroutine
from concurrent import futures
from contextlib import ExitStack
from typing import Any, TypeVar

from replaybox._cassette.codec import Json, decode
from replaybox._cassette.echo import AmbiguousEcho, Glossary
from replaybox._cassette.generated import subject_of
from replaybox._cassette.index import SNAPSHOT, Entry, essentials
from replaybox._cassette.lines import Line, to_json
from replaybox._cassette.volatile import Ambiguous, Difference, Translation
from replaybox._errors import SandboxError, TrialStopped
from replaybox._sandbox import http
from replaybox._sandbox.background_loop import background_loop
from replaybox._sandbox.capture import TRIAL_DIR, Capture
from replaybox._sandbox.request import Request
from replaybox._sandbox.stage import Stage
from replaybox._sandbox.tool import Arguments, Invoke, Tool, find_tool
from replaybox._sandbox.transcript import Call
from replaybox._sandbox.waiting import BLOCKING, run_blocking
from replaybox._sandbox.world import World

T = TypeVar("T")
Data = dict[str, Json]

_SHORTEST_SETUP = 120


class CannotCall(Exception):
    """The call was not made. The message says why."""


class Failed(Exception):
    """The backend gave no answer. That is an outage, and never drift."""


class Stuck(Failed):
    """The call is still running, so nothing more can be asked."""


class Caller:
    """One stay on the backend, from `setup` on."""

    def __init__(self, stage: Stage) -> None:
        self._world = world = World(stage)
        assert world.visit and stage.cassette
        world.loop = background_loop("agents").loop
        self._visit = world.visit
        self._cassette = stage.cassette
        self._capture = Capture(world, world.visit)
        self._translation = Translation()
        self._thread = futures.ThreadPoolExecutor(1)
        self._stay = ExitStack()

    def begin(self) -> None:
        limit = self._world.settings.timeout
        self._stay.enter_context(self._world.entered())
        self._live(self._visit.take(BLOCKING), None)
        self._live(self._visit.setup(BLOCKING), limit and max(limit, _SHORTEST_SETUP))

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._stay.close()
        self._world.close()

    def ask(self, entry: Entry) -> Data:
        limit = self._world.settings.timeout
        if entry.query is not SNAPSHOT:
            request = self._request(entry)
            return self._live(self._capture.answer(request, request.arguments, BLOCKING), limit)[0]
        if self._world.stage.snapshot is None:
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
        rules = entry.query.rules
        try:
            about = self._translation.subject_of_answer(entry.query)
        except Ambiguous:  # Only since this very answer was learned from.
            about = subject_of(entry.query)
        volatile = self._cassette.index.volatile_in(rules)
        return self._translation.reconcile(essentials(recorded, rules), essentials(live, rules), volatile, about)

    def _request(self, entry: Entry) -> Request:
        query = entry.query
        tool, invoke = self._rebuild(entry)
        if not tool.recorded:
            raise CannotCall(f"{tool.name} is now {'a stub' if tool.is_stub else 'always_run'}, and is not replayed")
        if TRIAL_DIR in to_json(query.args):
            raise CannotCall(f"{tool.name} was given a path in a trial's own folder")
        try:
            arguments: Arguments = decode(
                self._world.secrets.reveal(self._translation.to_live(query.args, subject_of(query)))
            )
            arguments = tool.bind(arguments)
        except TypeError as error:
            raise CannotCall(f"the recorded arguments do not fit: {error}") from None
        except (SandboxError, Ambiguous) as error:
            raise CannotCall(str(error)) from None
        if invoke is None:
            assert tool.rebuild
            invoke = tool.rebuild(arguments)
        request = Request(tool, arguments, invoke, not tool.blocks)
        request.call = Call(tool.name, query.args, "live", not query.rules.read_only)
        request.loop = self._world.loop
        return request

    def _rebuild(self, entry: Entry) -> tuple[Tool, Invoke | None]:
        name, recorded = entry.query.tool, self._cassette.recorded_rules.get(entry.query.tool)
        if recorded is None or not recorded.source:
            if found := http.rebuild(self._world.settings.http, name, entry.query.args):
                return found
            if recorded is not None:
                raise CannotCall("verify cannot make MCP calls or sign requests: only the agent can")
        tool = find_tool(name, recorded)
        if tool is None:
            raise CannotCall(f"importing the suite defines no tool {name}")
        if tool.recorded and tool.rebuild is None:
            raise CannotCall(f"{name} needs an object that only the agent has")
        return tool, None

    def _live(self, work: Coroutine[Any, Any, T], limit: float | None) -> T:
        """On another thread, so that a call which never returns can be left behind."""
        world = self._world
        result = self._thread.submit(run_blocking, work)
        if not futures.wait([result], limit).done:
            raise Stuck(f"outage: a call did not return in {limit:g} s")
        try:
            return result.result()
        except TrialStopped as stop:
            if world.fault:
                raise world.fault from world.fault.__cause__
            world.stopped = None  # One failed read says nothing against the next.
            raise Failed(f"outage: {str(stop).splitlines()[0]}") from None
