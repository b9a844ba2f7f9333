"""Turn what the live backend says into data that is fit to store, or stop the trial if it is not."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import NamedTuple

from replaybox._cassette.lines import from_json, to_json
from replaybox._data.stops import Stop
from replaybox._errors import SandboxError, how_to
from replaybox._isolation.callers import LiveCall
from replaybox._isolation.waiting import Waiter
from replaybox._isolation.written_files import watching_paths
from replaybox._trial.backend.attempts import failed_attempt, watching_attempts
from replaybox._trial.backend.held_objects import is_changeable
from replaybox._trial.backend.outage import causes, outage_in, outage_response
from replaybox._trial.backend.passed_failures import dropped_failure, quoted_failure
from replaybox._trial.backend.refusals import Outage
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.backend.state_watch import StateWatch
from replaybox._trial.changed_attributes import watching_attributes
from replaybox._trial.local_effects import TRIAL_DIR
from replaybox._trial.tool import Arguments
from replaybox._trial.tool_call import ToolCall
from replaybox._trial.tool_result import ToolResult
from replaybox._values import Json, Unstorable, decode, describe, encode

_WRONG_THREAD = "SQLite objects created in a thread"
_PAUSES_BEFORE_RETRIES = (0.05, 0.25, 1.0)
_LONGEST_PAUSE = 30


class CannotGoOn(Exception):
    """The backend gave no answer, or cannot be asked or believed. A trial stops; `verify` notes it and goes on."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Captured(NamedTuple):
    """A real tool's answer in storable form, and what else its cassette line has to say."""

    data: dict[str, Json]
    awaited: bool
    """Whether it came from an async generator."""
    seen: LiveCall


class Capture:
    """Asks the backend, tries a failed read again, and refuses what replay could not repeat."""

    def __init__(self, session: BackendSession) -> None:
        self._trial = session.trial
        self._session = session
        self._local = session.local
        self.identities = session.local.identities
        self.state = StateWatch(session)

    async def answer(self, call: ToolCall, arguments: Arguments, wait: Waiter) -> Captured:
        if value := self.identities.changed_since(call):
            problem = f"{call.tool.name} cannot be made again, because `{value}` has changed since it was replayed"
            raise CannotGoOn(Stop("miss", f"{problem}\n\n  Pass that value as an argument."))
        arguments = self._with_own_objects(call, arguments)
        matched = {name: value for name, value in arguments.items() if _is_matched(call, name) and is_changeable(value)}
        before = {name: describe(value) for name, value in matched.items()}
        if call.record.write or call.step or (call.entry and call.entry.line.moved):
            self.state.forget()
        trial, name = self._trial, call.tool.name
        pauses = iter(() if call.record.write else _PAUSES_BEFORE_RETRIES)
        while True:
            seen = LiveCall(name, not call.record.write, may_ask_model=call.tool.options.record_model)
            with (
                self.identities.as_on_arrival(call),
                self.identities.watching(seen),
                self._local.forbidding_changes(name),
                trial.stopwatch.recording_a_call(),
            ):
                done = await self._perform(call, arguments, seen, wait)
            if (outage := _outage_behind(call, done, seen)) is None:
                break
            if (pause := next(pauses, None)) is None or outage.retry_after > _LONGEST_PAUSE:
                effect = "Retried" if pause is None else f"The backend asked to wait {outage.retry_after:.0f} s"
                if call.record.write:
                    effect = "It may or may not have happened, so it was not retried"
                message = f"{name} failed ({outage})\n\n{effect}; nothing was stored as its answer."
                if call.tool.rules.source and not done.error:
                    message += " If such a failure is what the tool reports on, give it reports_outages=True."
                raise CannotGoOn(Stop("outage", message))
            with trial.waiting():
                await wait.sleep(max(pause, outage.retry_after))
        if trial.fault:
            trial.check()  # The tool swallowed a mistake in the suite, so its answer is not its true one.
        if done.error and any(_WRONG_THREAD in str(cause) for cause in causes(done.error)):
            fix = (
                f"Trials run in threads: open it in the tool or with check_same_thread=False, "
                f"then use {how_to.get().record_again}."
            )
            trial.fail(SandboxError(f"Tool {name} uses another thread's SQLite connection. {fix}"))
        if why := call.tool.why_unrecordable(name, done.error or done.result):
            trial.fail(SandboxError(why))
        changed = {key: value for key, value in matched.items() if describe(value) != before[key]}
        self._refuse_replaced(call, (call.arguments.get(key) for key in changed))
        data = self._storable(f"Tool {name}: its answer", lambda: done.data(encode))
        if changed:
            data |= self._storable(f"Tool {name}: an argument that it changed", lambda: {"arguments": encode(changed)})
        return Captured(data, done.awaited, seen)

    async def _perform(self, call: ToolCall, arguments: Arguments, seen: LiveCall, wait: Waiter) -> ToolResult:
        if not call.tool.rules.source:  # An HTTP or MCP call tells of its own failures, and has no other effects.
            return await self._session.perform(call, arguments, seen, wait)
        reach = self.identities.fingerprints.search(call.tool).reach
        attributes = watching_attributes(call, reach, seen) if reach.changed else nullcontext()
        seen.is_watched = True
        try:
            with watching_attempts(seen), watching_paths(seen, arguments.values()), attributes:
                return await self._session.perform(call, arguments, seen, wait)
        finally:
            seen.is_watched = False

    def _with_own_objects(self, call: ToolCall, arguments: Arguments) -> Arguments:
        """An ignored argument may be the backend itself. A write to a copy of it would be lost."""
        free = {name: value for name, value in call.arguments.items() if not _is_matched(call, name)}
        self._refuse_replaced(call, (call.tool.receiver, *free.values()))
        copied = {name: value for name, value in free.items() if arguments.get(name) is not value}
        own = {name: value for name, value in copied.items() if is_changeable(value) and self._session.holds(value)}
        return arguments | own if own else arguments

    def _refuse_replaced(self, call: ToolCall, objects: Iterable[object]) -> None:
        for each in filter(self._session.has_replaced, objects):
            message = (
                f"{call.tool.name} was handed a {type(each).__name__} that `setup` then replaced\n\nIt would act on "
                "the old one, so nothing was stored. Have `setup` reset it in place, or have the tool look it up."
            )
            raise CannotGoOn(Stop("miss", message))

    async def snapshot(self, wait: Waiter) -> dict[str, Json]:
        state = await self._session.snapshot(wait)
        return self._storable("The snapshot", lambda: {"snapshot": self.state.remember(state)})

    def _storable(self, subject: str, encoded: Callable[[], dict[str, Json]]) -> dict[str, Json]:
        trial = self._trial
        try:
            data = encoded()
        except Unstorable as error:
            trial.fail(SandboxError(f"{subject} cannot be stored. {error}"))
        text = to_json(data)
        if b'"$class"' in text:
            try:
                decode(data)  # An answer that cannot be read back would spoil the cassette for every later run.
            except SandboxError as error:
                trial.fail(SandboxError(f"{subject} cannot be stored. Return plain data. {error}"))
        if self._local.folder.created:
            data = from_json(text.replace(self._local.folder_text(), TRIAL_DIR))
        if not trial.secrets.might_hold(text):
            return data
        return {part: trial.secrets.conceal(value) for part, value in data.items()}


def _is_matched(call: ToolCall, argument: str) -> bool:
    return argument not in call.tool.hidden and argument not in call.tool.rules.ignore


def _outage_behind(call: ToolCall, done: ToolResult, seen: LiveCall) -> Outage | None:
    raised = outage_in(done.error) if done.error else None
    if raised or call.tool.options.reports_outages:
        return raised
    last = outage_response(done.result) or failed_attempt(seen)
    return last or quoted_failure(seen.attempts, call, done) or dropped_failure(seen.attempts)
