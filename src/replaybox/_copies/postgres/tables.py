"""A database as graders see it: the seed's tables, each fetched when it is first read, and a trial's changes to them.

Nothing here needs the driver, so a stored trial can be read anywhere.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from replaybox._cassette.lines import to_json, value_in
from replaybox._errors import SandboxError
from replaybox._values import describe
from replaybox._values.diff import MISSING, Path, Rows, differences, rows_without

type Row = dict[str, Any]
type Keys = dict[str, list[str]]
"""The columns of each table's primary key."""
type SeedRows = Callable[[str, str | None], Raw]
"""Gives the seed's rows of a table: all of them, or those that may have one primary key."""


class Delta(msgspec.Struct):
    """The rows that a table has lost and gained. A row that was updated is in both."""

    removed: Raw
    added: Raw


class StoredDatabase(msgspec.Struct, omit_defaults=True):
    """What a stored trial holds of its database."""

    tables: Keys
    """The seed's tables."""
    seed: str = ""
    """Names the seed's content, if the same name in a later run means the same content."""
    final_tables: Keys | None = None
    """The tables at the end, if they are not the seed's."""
    changes: dict[str, Delta] = {}
    read: dict[str, Raw] = {}
    """The seed's rows of each table that a grader has read."""
    looked_up: dict[str, dict[str, Raw]] = {}
    """The seed's rows that a grader has asked for singly, by table and key."""


def rows_text(rows: list[Row]) -> Raw:
    return Raw(to_json(describe(rows)))


def delta_between(before: list[Row], after: list[Row]) -> Delta | None:
    removed, added = rows_without(before, after), rows_without(after, before)
    return Delta(rows_text(removed), rows_text(added)) if removed or added else None


def _in_order(rows: list[Row], key: list[str]) -> Rows:
    if key:
        with suppress(TypeError):  # A key of a type that has no order leaves the rows as they came.
            rows = sorted(rows, key=lambda row: [row[column] for column in key])
    return Rows(rows, key)


class DatabaseState(Mapping[str, Rows]):
    """The tables at the start of a trial, or at its end. Each look-up gives a new copy of the rows."""

    def __init__(self, stored: StoredDatabase, fetch: SeedRows | None = None, *, at_start: bool = False) -> None:
        """What is fetched is noted in `stored`."""
        self.stored = stored
        self._fetch = fetch
        self._keys = stored.tables if at_start or stored.final_tables is None else stored.final_tables
        self._changes = {} if at_start else stored.changes

    def at_start(self) -> DatabaseState:
        return DatabaseState(self.stored, self._fetch, at_start=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> Rows:
        if name not in self._keys:
            raise KeyError(name)
        return self._changed(name, self._seed_rows(name))

    def by_key(self, name: str) -> Mapping[Any, Row] | None:
        """None unless the table has a primary key, and had the same one in the seed."""
        key = self._keys.get(name)
        return _RowsByKey(self, name) if key and key == self.stored.tables.get(name) else None

    def _row(self, name: str, key: str) -> Row:
        removed, added = (Rows(rows, self._keys[name]).by_key() for rows in self._delta(name))
        if key in removed or key in added:
            return added[key]
        return Rows(self._seed_rows(name, key), self._keys[name]).by_key()[key]

    def _seed_rows(self, name: str, key: str | None = None) -> list[Row]:
        if name not in self.stored.tables:
            return []
        if key is None or name in self.stored.read:
            known, place = self.stored.read, name
        else:
            known, place = self.stored.looked_up.setdefault(name, {}), key
        if place not in known:
            if self._fetch is None:
                raise SandboxError(
                    f"the stored trial lacks the table {name!r}, which no grader read at the time, and the seed may "
                    "have changed since. Grade outcome.changes, or run the suite again."
                )
            known[place] = self._fetch(name, key)
        rows: list[Row] = value_in(known[place], lenient=True)
        return rows

    def _delta(self, name: str) -> tuple[list[Row], list[Row]]:
        delta = self._changes.get(name)
        return (value_in(delta.removed, lenient=True), value_in(delta.added, lenient=True)) if delta else ([], [])

    def _changed(self, name: str, seed_rows: list[Row]) -> Rows:
        removed, added = self._delta(name)
        if removed and (key := self.stored.tables[name]):  # Unlike whole rows, keys still agree after redaction.
            gone = Rows(removed, key).by_key()
            kept = [row for place, row in Rows(seed_rows, key).by_key().items() if place not in gone]
        else:
            kept = rows_without(seed_rows, removed)
        return _in_order([*kept, *added], self._keys[name])

    def differences(self, other: DatabaseState) -> Iterable[tuple[Path, Any, Any]]:
        """How another state of the same seed differs. Only the rows that either has changed are looked at."""
        for name in {**self._keys, **other._keys}:
            if name in self._changes or name in other._changes or (name in self) != (name in other):
                ours, theirs = self._delta(name)[0], other._delta(name)[0]
                touched = [*ours, *rows_without(theirs, ours)]
                before, after = (each._changed(name, touched) if name in each else MISSING for each in (self, other))
                yield from differences(before, after, (name,))


class _RowsByKey(Mapping[Any, Row]):
    """A table in which looking up a row reads only that row."""

    def __init__(self, database: DatabaseState, name: str) -> None:
        self._database = database
        self._name = name

    def __getitem__(self, key: Any) -> Row:
        return self._database._row(self._name, str(key))

    def __iter__(self) -> Iterator[str]:
        return iter(self._database[self._name].by_key())

    def __len__(self) -> int:
        return len(self._database[self._name])
