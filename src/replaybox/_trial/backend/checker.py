"""Make stored calls on the backend and compare the answers. Catching up and `verify` are both this one job."""

from collections.abc import Iterator, Mapping

from replaybox._cassette.entry import Entry
from replaybox._cassette.generated import staleness
from replaybox._cassette.generated.learning import Difference, Generated
from replaybox._cassette.generated.translation import Doubt, EarlierSample, Ids, to_live, to_recorded
from replaybox._cassette.history import Key
from replaybox._cassette.lineage import drop, restamp
from replaybox._cassette.lines import Answer, to_json, without_variant
from replaybox._cassette.rules import Query
from replaybox._cassette.wording import beyond_wording, changes_for, own_changes, without_wording
from replaybox._data.stops import Stop
from replaybox._errors import SandboxError
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._redaction.secrets import MARK
from replaybox._trial import advice, misses
from replaybox._trial.backend.capture import CannotGoOn, Capture, Captured
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.local_effects import TRIAL_DIR
from replaybox._trial.task_context import CannotCall
from replaybox._trial.tool import STREAM, STREAM_PART, Arguments, Tool
from replaybox._trial.tool_call import ToolCall, encode_arguments
from replaybox._values import Json, decode

POLL_PATIENCE = 20
"""Seconds to wait for a polled answer to change as it did in the recording."""

type Data = dict[str, Json]
type Writes = Mapping[Key, Query]
"""The writes that the backend has been sent, by key, with the ignored values that they had."""


class Checker:
    """Speaks to the backend in the generated values that it has today, and never sends it one that is stale."""

    def __init__(self, session: BackendSession, capture: Capture) -> None:
        self._trial, self._context = session.trial, session.context
        assert session.context.cassette
        self.generated = Generated()
        self._cassette = session.context.cassette
        self._capture = capture
        self._stale: list[tuple[set[str], Stop]] = []

    def forget_values(self) -> None:
        """After another `setup` the values are new, but the places that hold them are the same."""
        self.generated = Generated(self.generated.links)

    def rebuild(self, entry: Entry) -> ToolCall:
        """A stored call that can be made without the trial that made it. Raises `CannotCall` if there is none."""
        query, context = entry.query, self._context
        if query.tool == STREAM_PART:
            raise CannotCall("it is part of a stream, which `sandbox confirm` can check")
        tool, invoke = context.tools.callable(context.settings, query, self._cassette.recorded_rules.get(query.tool))
        if not tool.recorded:
            raise CannotCall(f"{tool.name} is now {'a stub' if tool.is_stub else 'always_run'}, and is not replayed")
        if STREAM in tool.rules.incidental and STREAM in (entry.line.data().get("result") or ()):
            raise CannotCall(f"{tool.name} gave a stream, which only the agent knows how to read")
        if tool.options.never_run:
            raise CannotCall(f"{tool.name} is now never_run")
        if TRIAL_DIR in to_json(query.args):
            raise CannotCall(f"{tool.name} was given a path in a trial's own folder")
        try:
            arguments = tool.bind(decode(args := without_variant(query.args)))
        except TypeError as error:
            raise CannotCall(f"the recorded arguments do not fit: {error}") from None
        except SandboxError as error:
            raise CannotCall(str(error)) from None
        call = ToolCall(tool, arguments, args, invoke, not tool.blocks)
        call.query, call.loop = query, self._trial.loop
        for name in self._capture.identities.differences(call, entry.line.given or {}):
            raise CannotCall(f"{tool.name} was recorded with a `{name}` that only the agent has")
        return call

    def renew(self, key: Key, query: Query, tool: Tool | None, live: Data, writes: Writes) -> None:
        """If the line under a key is stale, keep it where the live answer confirms it, and otherwise make room."""
        entry, fingerprints = self._cassette.index.answers.get(key), self._context.fingerprints
        if entry is None or not fingerprints.changes(entry.line.code, tool):
            return
        if self.compare(entry, query, live, writes):
            drop(self._cassette, entry, has_setup=bool(self._context.setup))
        else:
            restamp(self._cassette, {entry: fingerprints.stamp(tool)})

    def note_confirmed(self, entry: Entry, tool: Tool | None) -> None:
        """The backend has just given a line's answer again. If the line has no fingerprint, it gets today's."""
        if entry.line.code is None and (stamp := self._context.fingerprints.stamp(tool)):
            restamp(self._cassette, {entry: stamp})

    async def ask(self, call: ToolCall, wait: Waiter) -> Captured:
        return await self._capture.answer(call, self.live_arguments(call), wait)

    def live_arguments(self, call: ToolCall) -> Arguments:
        """The arguments as the agent gave them, but with today's generated values and the real secrets."""
        query, given, secrets = call.query, call.record.encoded_args, self._trial.secrets
        if why := self._cassette.imported_start.objection(self._cassette.index, query):
            raise CannotGoOn(_unproven_start(query.tool, why, has_setup=bool(self._context.setup)))
        given = secrets.without_stand_ins(given)
        for values, stop in self._stale:
            if value := staleness.carried(given, values):
                raise CannotGoOn(misses.stale_value(call, value, stop))
        try:
            wanted = to_live(self.generated, query, given, self._ids(query))
            if MARK.encode() in to_json([query.args, given]):
                # The first raises where the call was matched under a secret that this machine lacks.
                secrets.reveal(to_live(self.generated, query, query.args, self._ids(query)))
                wanted = secrets.reveal(wanted)
        except Doubt as doubt:
            raise CannotGoOn(misses.in_doubt(query, doubt, "was not sent")) from None
        except SandboxError as error:
            raise CannotGoOn(Stop("miss", f"{call.tool.name} cannot go live: {error}")) from None
        if wanted is given and call.entry is None:
            return call.arguments
        # The agent may have changed its objects since a call that is only now caught up.
        current = encode_arguments(call.tool, call.arguments)
        changed = {name: value for name, value in wanted.items() if current.get(name) != value}
        return {**call.arguments, **decode(changed)} if changed else call.arguments

    def compare(self, entry: Entry, query: Query, live: Data, writes: Writes) -> list[Difference]:
        """Learn today's generated values from a line's live answer, and return what else differs."""
        recorded, secrets = entry.line.data(), self._trial.secrets
        if recorded != live and (MARK.encode() in (text := entry.line.text()) or secrets.might_hold(text)):
            recorded, live = secrets.reconcile(recorded, live)
        tolerance, changes = self._cassette.index.tolerance(query.rules), own_changes(entry, query)
        sides = [without_wording(each, changes) for each in (recorded, live)]
        # Most writes echo only their own values, and to go through all earlier ones would make a long trial quadratic.
        if tolerance.volatile or not query.rules.ignore or to_json(sides[0]) != to_json(sides[1]):
            changes = changes_for(entry, query, writes)
            sides = [without_wording(each, changes) for each in (recorded, live)]
        found = beyond_wording(self.generated.compare(query, sides[0], sides[1], tolerance), changes)
        self._cassette.imported_start.note(entry, not found)
        return found

    def agree(self, query: Query, first: Data, second: Data) -> bool:
        """Whether two answers differ at most in generated values that are sure to be translated."""
        generated = Generated()
        found = generated.compare(query, first, second, self._cassette.index.tolerance(query.rules))
        return not (found or generated.has_small_changes)

    def drift(self, entry: Entry, query: Query, live: Data, writes: Writes, found: list[Difference]) -> Stop:
        changes = changes_for(entry, query, writes)
        edit = advice.for_drift(self._cassette, entry, Answer.of(live), changes, found)
        return misses.drift(query, entry, found, self._cassette, edit)

    def distrust(self, entry: Entry, found: list[Difference], stop: Stop) -> None:
        """Refuse from now on any call that carries what a read used to give, and gives no more."""
        self.generated.read_unchanged()
        # What the read was asked about, the agent knew already.
        values = staleness.values_at_stake(entry.line.data(), found) - staleness.texts_of(entry.query.args)
        self._stale.append((values - self.generated.sides[0].moved - staleness.words_of(entry.query.args), stop))

    def recorded_form(self, query: Query, live: Data, earlier: EarlierSample | None = None) -> Data:
        """A live answer with the ids by which the cassette knows its things. Raises `Doubt`."""
        tolerance = self._cassette.index.tolerance(query.rules)
        data: Data = to_recorded(self.generated, query, live, tolerance, self._ids(query), earlier)
        return data

    def _ids(self, query: Query) -> Ids:
        return [*query.rules.ids, *self._context.settings.ids.items()]


def poll_pauses() -> Iterator[float]:
    """The seconds to sleep between attempts, until patience runs out. How long a job takes is no part of its answer."""
    give_up_at, pause = now() + POLL_PATIENCE, 0.001
    while now() < give_up_at:
        pause = min(pause * 1.5, 1)
        yield pause


def _unproven_start(tool: str, why: str, *, has_setup: bool) -> Stop:
    reason = f"`setup` is not shown to reach the trace's start: {why}" if has_setup else "the suite has no `setup`"
    return Stop(
        "miss",
        f"{tool} is a write from an imported trace, and was not sent again\n\n  That is because {reason}.\n"
        "  Have `setup` make the state that the trace read, or record the task with --fresh on a backend for tests.",
    )
