"""Note the SQLite tables that a recorded tool changes, and stop an agent that then reads one for itself.

They are kept with the files that the tool wrote, in `_isolation/written_files`.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
lazy import sqlite3

from replaybox._isolation.callers import agents_trial, caller, holding, recording_call
from replaybox._isolation.written_files import check_tables, has_table, table_name

_NAME = r"""\s+(?:\W?main\W?\.)?["`\[]?(\w+)"""
_WRITTEN = re.compile(rf"(?i)\b(?:INTO|UPDATE(?:\s+OR\s+\w+)?|DELETE\s+FROM){_NAME}")
_READ = re.compile(rf"(?i)\b(?:(?<!DELETE )FROM|JOIN){_NAME}")


def watching_tables(execute: Callable[..., Any], handle: Any, *args: Any) -> Any:
    """Run a statement on a connection or a cursor."""
    if args and (trial := agents_trial(caller.get())) and trial.files_of_tools:
        check_tables(trial, _names(handle, _READ.findall(str(args[0]))))
    cursor = execute(handle, *args)
    # Only a statement that changes rows has a count.
    if (seen := recording_call()) and cursor.rowcount >= 0:
        tables = [each for each in _WRITTEN.findall(args[0])[:1] if not has_table(seen, each.lower())]
        seen.files.update(_names(handle, tables))
    return cursor


def _names(handle: Any, tables: list[str]) -> list[str]:
    connection = handle.connection if isinstance(handle, sqlite3.Cursor) else handle
    with suppress(sqlite3.Error), holding(caller, None):
        # A cursor that is made directly has none of the user's row factory.
        file = tables and sqlite3.Cursor(connection).execute("PRAGMA database_list").fetchall()[0][2]
        return [table_name(os.fsdecode(file), table.lower()) for table in tables if file]
    return []
