"""Check what a call does besides answering, and put into its line what replay must know of that."""

from typing import Any, cast

from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.history import ReadKey
from replaybox._cassette.lines import InnerWrite
from replaybox._data.transcript import Call
from replaybox._errors import SandboxError, how_to
from replaybox._isolation.callers import LiveCall
from replaybox._isolation.waiting import Waiter
from replaybox._isolation.written_files import stored_names
from replaybox._listing import some_of
from replaybox._trial.backend.catch_up import CatchUp
from replaybox._trial.backend.checker import Data
from replaybox._trial.backend.session import BackendSession
from replaybox._trial.backend.state_watch import StateWatch, changed_by_read, changed_without_call, fields_in
from replaybox._trial.tool_call import ToolCall
from replaybox._values.walk import leaves


class EffectChecks:
    """Looks at the state around one trial's new calls. A trial that polls is excused a state that moves by itself."""

    def __init__(self, session: BackendSession, state: StateWatch, catch_up: CatchUp, calls: list[ToolCall]) -> None:
        assert session.context.cassette
        self._trial, self._local, self._cassette = session.trial, session.local, session.context.cassette
        self._has_snapshot = session.context.snapshot is not None
        self._state = state
        self._catch_up = catch_up
        self._calls = calls
        self._unexplained: SandboxError | None = None
        self._unexplained_so_far: SandboxError | None = None
        """A change after a write, which a later read may yet show to be the write's own late effect."""
        self._inner_writes: list[tuple[str, list[Call], int]] = []
        """The tools that ran, each with the writes that it called, and how many of them before it returned."""

    async def before(self, call: ToolCall, wait: Waiter) -> list[Difference] | None:
        """How the state has changed by itself since the trial's latest write. None if the call is not checked."""
        if not call.record.write:
            self._unexplained_so_far = None
        if call.tool.quiet or not self._can_look():
            return None
        if call.record.write:
            if call.after is None:  # The write's snapshot would take the change for the write's own.
                await self._refuse_change(f"before {call.record}", wait)
            return None
        if not self._state.can_afford(call.tool.name):
            self._state.reads.append(str(call.record))
            return None
        return await self._look(wait) if call.after or not self._state.knows_state else []

    async def after(
        self, call: ToolCall, live: Data, seen: LiveCall, earlier: list[Difference] | None, wait: Waiter
    ) -> dict[str, Any]:
        """Fields for the call's line. `earlier` is what `before` gave."""
        conceal = self._trial.secrets.conceal
        self._inner_writes.append((seen.tool, seen.writes, len(seen.writes)))
        fields: dict[str, Any] = {
            "writes": [InnerWrite(each.tool, conceal(each.encoded_args)) for each in seen.writes] or None,
            "files": (seen.files and conceal(stored_names(seen))) or None,
            "attributes": sorted(seen.attributes) or None,
        }
        if earlier is None or seen.stubs:
            return fields
        unchecked = self._state.reads
        found = await self._look(wait)
        if earlier and not cast(ReadKey, call.key)[2] and _shows(live, earlier):
            fields["settled"] = True
        elif earlier:
            self._unexplained = self._unexplained or changed_without_call(f"before {call.record}", fields_in(earlier))
        elif found and unchecked:
            self._unexplained = changed_by_read(some_of([*unchecked, str(call.record)]), fields_in(found))
        if found and not unchecked:
            across = {path for path, *_ in found} - {path for path, *_ in earlier}
            fields["moved"] = conceal(fields_in([each for each in found if each[0] in across]))
        return fields

    async def at_end(self, wait: Waiter) -> None:
        for tool, writes, stored in self._inner_writes if self._trial.has_guards else ():
            if late := writes[stored:]:
                self._trial.fail(
                    SandboxError(
                        f"{tool} left something running that called the write {late[0].tool}, which no guard "
                        f"would see in replay. Have {tool} wait for it, and use {how_to.get().record_again}."
                    )
                )
        if self._can_look() or self._unexplained or self._unexplained_so_far:
            await self._refuse_change(self._latest_moment(), wait)

    async def before_losing_backend(self, wait: Waiter) -> None:
        """Another trial is about to reset the state, and with it any change that went through no tool."""
        reads = self._state.reads
        if self._can_look() and self._state.knows_state and (fields := fields_in(await self._look(wait))):
            when = self._latest_moment()
            error = changed_by_read(some_of(reads), fields) if reads else changed_without_call(when, fields)
            if any(call.step for call in self._catch_up.made):
                self._unexplained_so_far = error
            else:
                self._unexplained = self._unexplained or error

    def _latest_moment(self) -> str:
        return f"after {self._calls[-1].record}" if self._calls else "in the trial"

    def _can_look(self) -> bool:
        """Whether the backend is in this trial's state, and in no other's."""
        is_own = self._catch_up.has_begun and not (self._local.stubbed_writes or self._catch_up.others_writes().total)
        return self._has_snapshot and is_own

    async def _refuse_change(self, when: str, wait: Waiter) -> None:
        if any(not call.record.write and (call.step or cast(ReadKey, call.key)[2]) for call in self._calls):
            return
        reads = self._state.reads
        if self._state.knows_state and (fields := fields_in(await self._look(wait))):
            self._trial.fail(changed_by_read(some_of(reads), fields) if reads else changed_without_call(when, fields))
        if error := self._unexplained or self._unexplained_so_far:
            self._trial.fail(error)

    async def _look(self, wait: Waiter) -> list[Difference]:
        with self._trial.stopwatch.preparing():
            return await self._state.changes(self._cassette, wait)


def _shows(answer: Data, changes: list[Difference]) -> bool:
    """Whether an answer holds one of the values that the state has taken on."""
    new = {str(value) for *_, after in changes for _, value, _ in leaves(after)}
    shown = [str(value) for _, value, _ in leaves(answer)]
    return any(value == text or (len(value) > 3 and value in text) for value in new for text in shown)
