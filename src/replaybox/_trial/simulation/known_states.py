"""Tell a trial's simulation where the real backend, or its recording, has got to."""

from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple, Protocol

from msgspec import Raw

from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.history import START, Key
from replaybox._trial.cursor import Cursor
from replaybox._trial.simulation.states import BackendState, recorded_state
from replaybox._trial.tool_call import Step, ToolCall


class Progress(NamedTuple):
    """How the backend has moved since it was last asked about."""

    state: BackendState | None
    """The latest state that has a snapshot, if one was wanted and there is a new one."""
    calls: list[ToolCall]
    """The calls that have moved it since, oldest first."""


class KnownStates(Protocol):
    """The snapshots of one mode."""

    def progress(self, *, wants_state: bool) -> Progress: ...

    def note_write(self, call: ToolCall) -> None:
        """A write is on its way to the cassette or the backend."""


class RecordedStates:
    """The snapshots that a cassette has along a trial's writes."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._seen: Step | None = None
        self._has_begun = False

    def note_write(self, call: ToolCall) -> None:
        """The cursor keeps the trial's steps."""

    def progress(self, *, wants_state: bool) -> Progress:
        steps = list(takewhile(lambda step: step is not self._seen, self._cursor.steps()))
        self._seen, state = self._cursor.tip, None
        for newer, step in enumerate(steps if wants_state else ()):
            if step.call.entry and (state := self._state(step.snapshot_key)):
                del steps[newer:]
                break
        if state is None and not self._has_begun:
            state = self._state(START)
        self._has_begun = self._has_begun or state is not None
        moved = (call for call, _ in self._cursor.moved.values())
        return Progress(state, [*(step.call for step in reversed(steps)), *moved])

    def _state(self, key: Key) -> BackendState | None:
        cursor = self._cursor
        entry = cursor.cassette.index.answers.get(key)
        if entry is None or entry.rival or cursor.changes_behind(entry, None):
            return None
        try:
            snapshot = (entry.line if key == START else cursor.answer(entry)).snapshot
        except Unproven:
            return None
        cursor.used.add(entry)
        return recorded_state(snapshot)


class LiveStates:
    """The live backend's snapshot, which is taken just before the first call that is simulated."""

    def __init__(self, latest: Callable[[], Raw | None]) -> None:
        self._latest = latest
        self._writes: list[ToolCall] = []

    def note_write(self, call: ToolCall) -> None:
        self._writes.append(call)

    def progress(self, *, wants_state: bool) -> Progress:
        writes, self._writes = self._writes, []
        if wants_state and (snapshot := self._latest()):
            return Progress(BackendState(bytes(snapshot)), [])
        return Progress(None, writes)
