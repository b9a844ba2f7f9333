"""Stop a replaying trial before it writes to a SQLite file outside `trial.dir`.

Statements are guarded, not connections, because a connection may be older than the trial. SQLite itself says what a
statement would write, in its EXPLAIN listing. An authorizer would displace the user's own, and would take a
`CREATE TABLE IF NOT EXISTS` that does nothing for a write.
"""

import os
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any
lazy import sqlite3

from replaybox._files import project_root, shown
from replaybox._integrations.unrecorded.permission import is_allowed, is_housekeeping, refuse
from replaybox._integrations.unrecorded.sqlite_tables import watching_tables
from replaybox._isolation import patches
from replaybox._isolation.always_running import always_running, replaying_trial
from replaybox._isolation.patches import Patch
from replaybox._trial.running_trial import RunningTrial

type _Handle = sqlite3.Connection | sqlite3.Cursor

_ATTACH = re.compile(r"\s*attach\b", re.IGNORECASE)
_MAIN = 0
_UNKNOWN_FILE = "*"


def install() -> None:
    patches.register("sqlite3", _patches)


def _patches(module: Any) -> Iterator[Patch]:
    for owner in (module.Connection, module.Cursor):
        yield Patch(owner, "execute", _execute)
        yield Patch(owner, "executemany", _execute_many)
    yield Patch(module.Cursor, "executescript", _execute_script)  # The connection's method calls this one.
    yield Patch(module.Connection, "blobopen", _open_blob)
    yield Patch(module.Connection, "backup", _back_up)


class _Inspection:
    """Asks a connection what a statement would write, and stops the trial if that is a file which others share."""

    def __init__(self, trial: RunningTrial, connection: sqlite3.Connection) -> None:
        self._trial = trial
        self._connection = connection

    def check_statement(self, sql: Any, parameters: Any = ()) -> bool:
        """False if the statement cannot be compiled as things stand."""
        listing = self._ask(f"EXPLAIN {str(sql).lstrip('; \t\r\n')}", parameters)
        if listing is None:
            return False
        steps = [(_as_text(opcode), database, flag) for _, opcode, database, flag, *_ in listing]
        if all(opcode != "AutoCommit" for opcode, *_ in steps):  # BEGIN IMMEDIATE only takes the lock.
            for opcode, database, flag in steps:
                if opcode == "Vacuum" or (opcode == "Transaction" and flag):
                    self.check_database(database)
        return True

    def check_script(self, script: str) -> None:
        has_attached = False
        for position, statement in enumerate(_statements(script)):
            # A statement that needs what an earlier one makes cannot be compiled yet, and may write anywhere.
            if not self.check_statement(statement) and position:
                self.check_database(None)
                if has_attached:
                    self._check_file(_UNKNOWN_FILE)
            has_attached = has_attached or bool(_ATTACH.match(statement))

    def check_database(self, which: int | str | None) -> None:
        """Check a write to the database of this number or name, or to any."""
        databases = self._ask("PRAGMA database_list")
        if databases is None:  # The user's authorizer refuses to tell.
            return self._check_file(_UNKNOWN_FILE)
        for number, name, file in databases:
            if file and which in (None, number, _as_text(name)):
                self._check_file(_as_text(file))

    def _check_file(self, file: str) -> None:
        trial, path = self._trial, Path(file)
        if trial.folder.created and path.is_relative_to(trial.folder.path):
            return
        roots = [root for root in (project_root(Path.cwd()), Path.cwd()) if path.is_relative_to(root)]
        names = [file, path.name, *(path.relative_to(root).as_posix() for root in roots)]
        # SQLite has resolved the links in the path, and the user may not have.
        names += [entry for entry in trial.settings.allow if os.path.realpath(entry) == file]
        if not (is_allowed(trial, names) or is_housekeeping()):
            what = "a SQLite file" if file == _UNKNOWN_FILE else f"the SQLite file {shown(path)}"
            remedy = "Make it inside a @tool function, keep the file in trial.dir"
            refuse(trial, f"a write to {what}", remedy, path.name)

    def _ask(self, sql: str, parameters: Any = ()) -> list[Any] | None:
        try:
            with always_running(self._trial):
                # A cursor that is made directly has none of the user's row factory.
                return sqlite3.Cursor(self._connection).execute(sql, parameters).fetchall()
        except sqlite3.Error:
            return None


def _inspect(handle: _Handle) -> _Inspection | None:
    trial = replaying_trial()
    if not isinstance(trial, RunningTrial):
        return None
    return _Inspection(trial, handle.connection if isinstance(handle, sqlite3.Cursor) else handle)


def _as_text(value: Any) -> str:
    """A connection's `text_factory` may give bytes."""
    return value if isinstance(value, str) else os.fsdecode(bytes(value))


def _statements(script: str) -> Iterator[str]:
    statement = ""
    for piece in script.split(";"):
        statement += f"{piece};"
        if sqlite3.complete_statement(statement):
            if not _is_empty(statement):
                yield statement
            statement = ""
    if not _is_empty(statement):
        yield statement


def _is_empty(statement: str) -> bool:
    return not re.sub(r"--.*|/\*[\s\S]*?\*/", "", statement).strip("; \t\r\n")


def _execute(execute: Callable[..., Any], handle: _Handle, /, *args: Any) -> Any:
    if args and (inspection := _inspect(handle)):
        inspection.check_statement(*args[:2])
    return watching_tables(execute, handle, *args)


def _execute_many(execute: Callable[..., Any], handle: _Handle, sql: str, rows: Any, /) -> Any:
    if inspection := _inspect(handle):
        rows = iter(rows)
        for first in rows:
            inspection.check_statement(sql, first)
            return execute(handle, sql, chain([first], rows))
    return watching_tables(execute, handle, sql, rows)


def _execute_script(execute: Callable[..., Any], handle: _Handle, script: str, /) -> Any:
    if isinstance(script, str) and (inspection := _inspect(handle)):
        inspection.check_script(script)
    return execute(handle, script)


def _open_blob(open_blob: Callable[..., Any], connection: sqlite3.Connection, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("readonly") and (inspection := _inspect(connection)):
        inspection.check_database(kwargs.get("name", _MAIN))
    return open_blob(connection, *args, **kwargs)


def _back_up(back_up: Callable[..., Any], source: sqlite3.Connection, /, target: Any, **kwargs: Any) -> Any:
    if isinstance(target, sqlite3.Connection) and (inspection := _inspect(target)):
        inspection.check_database(_MAIN)
    return back_up(source, target, **kwargs)
