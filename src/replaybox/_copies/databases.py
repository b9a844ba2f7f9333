"""Read the tables of the SQLite databases in a trial's folder, as plain rows for graders."""

import shutil
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any
lazy import sqlite3

from replaybox._files import disk_errors

Tables = dict[str, list[dict[str, Any]]]

HEADER = b"SQLite format 3\0"
_SIDE_FILES = ("-wal", "-shm", "-journal")


def owner(name: str) -> str | None:
    """The database that a file of this name would be the log or index of."""
    return name.rpartition("-")[0] if name.endswith(_SIDE_FILES) else None


def read_tables(path: Path) -> Tables | None:
    """The committed rows of each table, or None if the file is damaged."""
    # A copy is free of the locks of a connection that the agent left open, and reading it changes nothing of theirs.
    with disk_errors("copy", path), tempfile.TemporaryDirectory(prefix="replaybox-") as scratch:
        copy = Path(scratch, "copy")
        for suffix in ("", "-wal", "-journal"):
            if Path(f"{path}{suffix}").is_file():
                shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
        try:
            with closing(sqlite3.connect(copy)) as connection:
                connection.text_factory = lambda text: text.decode(errors="backslashreplace")
                return _tables(connection)
        except sqlite3.DatabaseError:
            return None


def _tables(connection: sqlite3.Connection) -> Tables:
    tables: Tables = {}
    listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY name"
    for (name,) in connection.execute(listing).fetchall():
        quoted = name.replace('"', '""')
        try:
            # Without NOT INDEXED, a covering index could change the order of the rows.
            cursor = connection.execute(f'SELECT * FROM "{quoted}" NOT INDEXED')
        except sqlite3.OperationalError:  # A virtual table whose extension only the agent has loaded.
            continue
        columns = [column[0] for column in cursor.description]
        tables[name] = [dict(zip(columns, row, strict=True)) for row in cursor]
    return tables


def merge(databases: dict[str, Tables]) -> Tables:
    """All tables by name, or by "file:name" where several databases have one of that name."""
    uses = Counter(name for tables in databases.values() for name in tables)
    return {
        name if uses[name] == 1 else f"{file}:{name}": rows
        for file, tables in databases.items()
        for name, rows in tables.items()
    }
