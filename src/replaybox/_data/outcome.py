"""What graders are given: the final state and everything that led to it."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from replaybox._cassette.lines import NOTHING, value_in
from replaybox._cassette.rules import Rules
from replaybox._copies.local_state import LocalState
from replaybox._copies.postgres.tables import DatabaseState, SeedRows, StoredDatabase
from replaybox._data.stops import Cause
from replaybox._data.task import Task, own_copy
from replaybox._data.transcript import Call, Event
from replaybox._errors import CassetteMiss, SandboxError, how_to
from replaybox._values import Json, decode, describe
from replaybox._values.diff import MISSING, Path, differences, dotted, has_property

if TYPE_CHECKING:
    from replaybox._data.settings import Settings

__all__ = ["MISSING", "Change", "Outcome", "State", "StoredState"]

ReferenceCalls = Iterable[tuple[str, Mapping[str, Any]]]


class Change(NamedTuple):
    """A value at the start of a trial, and at its end."""

    before: Any
    after: Any


class StoredState(msgspec.Struct, omit_defaults=True):
    """A `State` as a stored trial holds it."""

    snapshot: msgspec.Raw = NOTHING
    local: msgspec.Raw = NOTHING
    files: Json = None
    missing: str = ""
    database: StoredDatabase | None = None
    cause: Cause = "miss"

    def restore(self, seed_rows: SeedRows | None = None) -> State:
        local = LocalState(value_in(self.local, lenient=True) if self.local else None)
        database = DatabaseState(self.database, seed_rows) if self.database else None
        files = decode(self.files or {}, lenient=True)
        return State(self.snapshot, local, files, self.missing, database, self.cause)


class State(NamedTuple):
    """The world at one moment."""

    snapshot: msgspec.Raw
    local: LocalState
    """`trial.state`, and the tables in `trial.dir`."""
    files: Mapping[str, str | bytes]
    missing: str = ""
    """Why there is no snapshot, where the suite takes them."""
    database: DatabaseState | None = None
    """Only a final state has it, since it also tells how the database began."""
    cause: Cause = "miss"
    """What a missing snapshot makes of a trial whose graders need it."""

    def stored(self) -> StoredState:
        files = describe(dict(self.files)) if self.files else None
        # Graders go on to add the tables that they read to this same object.
        database = None if self.database is None else self.database.stored
        return StoredState(self.snapshot, self.local.text(), files, self.missing, database, self.cause)

    def copy_of_local(self) -> dict[str, Any]:
        try:
            return self.local.copy()
        except Exception:  # An agent may leave anything in `trial.state`, such as an open client.
            return dict(self.local.values)


class Outcome(Mapping[str, Any]):
    """A read-only mapping of the state in which a trial left the world."""

    def __init__(
        self,
        task: Task,
        output: Any,
        transcript: Sequence[Event],
        initial: State,
        final: State,
        clock: datetime | None = None,
        run_reference: Callable[[ReferenceCalls], Outcome] | None = None,
        stopped: bool = False,
        settings: Settings | None = None,
        rules: Mapping[str, Rules] = frozendict(),
    ) -> None:
        self._task = task
        self.output = output
        """What the agent returned."""
        self.transcript = list(transcript)
        """Calls, notes and the conversation with the model, in order."""
        self.clock = clock
        """The time at which the trial's clock stood, or None if it ran."""
        self.stopped = stopped
        """Whether the trial ended before the agent did. Only guards judge such an outcome."""
        self._initial = initial
        self._final = final
        self._run_reference = run_reference
        self._settings = settings
        self._rules = rules
        self._redact = settings.redact if settings else ()
        self._volatile = settings.volatile if settings else ()
        self._missed: list[CassetteMiss] = []

    def __getitem__(self, key: str) -> Any:
        # The local world is always there, so reading only that is no miss.
        if key in self._final.local.values:
            return self._local[key]
        if has_property(self._task.state, key):
            return getattr(self.state, key)
        return self._tables[key] if key in self._tables else self._state[key]

    def __contains__(self, key: object) -> bool:
        is_local = key in self._final.local.values or has_property(self._task.state, key)
        return is_local or key in self._tables or key in self._state

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._state, *self._tables]))

    def __len__(self) -> int:
        return len(self._state.keys() | self._tables.keys())

    def __repr__(self) -> str:
        tables = f", tables={list(self._tables)}" if self._tables else ""
        return f"Outcome({'<not recorded>' if self._final.missing else self._state}{tables})"

    @cached_property
    def task(self) -> Task:
        """The task as it was written, whatever the agent did to its own copy."""
        return own_copy(self._task)

    @cached_property
    def initial(self) -> Mapping[str, Any]:
        """The state before the agent began."""
        if (database := self._final.database) is None:
            return MappingProxyType(self._initial_state)
        tables: Any = database.at_start()
        return MappingProxyType(ChainMap(self._initial.copy_of_local(), tables, self._initial_state))

    @cached_property
    def state(self) -> Any:
        """`trial.state` as the agent left it, of the type of `Task.state`."""
        return self._final.local.as_kind_of(self._task.state)

    @cached_property
    def changes(self) -> dict[str, Change]:
        """Each dotted path whose value differs from the start. Files are under `files.<name>`."""
        return {dotted(path): Change(old, new) for path, old, new in self._differences()}

    def _rows_by_key(self, table: str) -> Mapping[Any, Any] | None:
        """A way to find single rows of a PostgreSQL table, which may be too large to read and store whole."""
        database = self._final.database
        return None if database is None or table in self._final.local.values else database.by_key(table)

    def _differences(self, other: Outcome | None = None) -> list[tuple[Path, Any, Any]]:
        """How the final state differs from the start, or from another outcome of the same task."""
        state, files = (self._initial_state, self._initial.files) if other is None else (other._state, other.files)
        final, within, local = self._state, [], (self._initial if other is None else other._final).local
        if local.has_parts:  # Its parts may refer back to it, which only the original can show.
            state, final, within = state | local.values, final | self._final.local.values, [id(local.object)]
        found = [*differences(state, final, (), tuple(within)), *differences(files, self._final.files, ("files",))]
        if (database := self._final.database) is not None:
            theirs = None if other is None else other._final.database
            found += (database.at_start() if theirs is None else theirs).differences(database)
        return found

    @property
    def calls(self) -> list[Call]:
        """Every call that the agent attempted, in order."""
        return [event for event in self.transcript if isinstance(event, Call)]

    @property
    def writes(self) -> list[Call]:
        """The calls of tools that are not `read_only`."""
        return [call for call in self.calls if call.write]

    @property
    def files(self) -> Mapping[str, str | bytes]:
        """The files in `trial.dir` by relative name: text where they are UTF-8."""
        return MappingProxyType(self._final.files)

    def state_after(self, calls: ReferenceCalls) -> Outcome:
        """The outcome of making just these `(tool, arguments)` calls from the task's start."""
        if self._run_reference is None:
            raise SandboxError("state_after needs the task's cassette, so it works only in a suite's graders.")
        try:
            reference = self._run_reference(calls)
        except CassetteMiss as miss:
            self._missed.append(miss)
            raise
        reference._missed = self._missed
        return reference

    def _forget(self) -> None:
        """Hand out new copies of the state from now on."""
        for name in ("_local", "_state", "_initial_state", "changes", "initial", "state", "task"):
            vars(self).pop(name, None)

    @property
    def _tables(self) -> Mapping[str, Any]:
        return self._final.database or {}

    @cached_property
    def _initial_state(self) -> dict[str, Any]:
        return self._snapshot(self._initial) | self._initial.copy_of_local()

    @cached_property
    def _local(self) -> dict[str, Any]:
        return self._final.copy_of_local()

    @cached_property
    def _state(self) -> dict[str, Any]:
        return self._snapshot(self._final) | self._local

    def _snapshot(self, state: State) -> dict[str, Any]:
        if state.missing:
            # Noted as well as raised: a grader that catches it has still judged without the state.
            self._missed.append(CassetteMiss(state.missing, state.cause))
            raise self._missed[-1]
        snapshot = value_in(state.snapshot, lenient=True) if state.snapshot else {}
        if not isinstance(snapshot, Mapping):
            raise SandboxError(
                f"The stored snapshot is not a mapping. Record the task again with {how_to.get().record_again}."
            )
        return dict(snapshot)
