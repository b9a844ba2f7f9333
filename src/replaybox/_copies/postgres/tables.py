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

    def __init__(
        self, stored: StoredDatabase, fetch: Callable[[str], Raw] | None = None, *, at_start: bool = False
    ) -> None:
        """`fetch` gives the seed's rows of a table, which are then noted in `stored`."""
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

    def _seed_rows(self, name: str) -> list[Row]:
        if name not in self.stored.tables:
            return []
        if name not in self.stored.read:
            if self._fetch is None:
                raise SandboxError(
                    f"the stored trial lacks the table {name!r}, which no grader read at the time, and the seed may "
                    "have changed since. Grade outcome.changes, or run the suite again."
                )
            self.stored.read[name] = self._fetch(name)
        rows: list[Row] = value_in(self.stored.read[name], lenient=True)
        return rows

    def _delta(self, name: str) -> tuple[list[Row], list[Row]]:
        delta = self._changes.get(name)
        return (value_in(delta.removed, lenient=True), value_in(delta.added, lenient=True)) if delta else ([], [])

    def _changed(self, name: str, seed_rows: list[Row]) -> Rows:
        removed, added = self._delta(name)
        return _in_order([*rows_without(seed_rows, removed), *added], self._keys[name])

    def differences(self, other: DatabaseState) -> Iterable[tuple[Path, Any, Any]]:
        """How another state of the same seed differs. Only the rows that either has changed are looked at."""
        for name in {**self._keys, **other._keys}:
            if name in self._changes or name in other._changes or (name in self) != (name in other):
                ours, theirs = self._delta(name)[0], other._delta(name)[0]
                touched = [*ours, *rows_without(theirs, ours)]
                before, after = (each._changed(name, touched) if name in each else MISSING for each in (self, other))
                yield from differences(before, after, (name,))
