"""Lay a table out as rows, so that secrets, ids and `volatile` fields are found by their columns' names."""

from collections.abc import Sequence
from typing import Any


def as_rows(names: Sequence[object], columns: Sequence[Sequence[object]]) -> list[Any]:
    """Mappings, or lists if the names cannot be their keys."""
    rows = zip(*columns, strict=True)
    if all(type(name) is str for name in names) and len(set(names)) == len(names):
        return [dict(zip(names, row, strict=True)) for row in rows]
    return [list(row) for row in rows]


def as_columns(names: Sequence[object], rows: list[Any]) -> list[list[Any]]:
    return [[row[name if type(row) is dict else position] for row in rows] for position, name in enumerate(names)]
