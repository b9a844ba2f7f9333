"""Put what a trial did to its private database into terms that can be counted across trials.

No two trials word their SQL alike, so it is what the statements did that tells failures from passes.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from replaybox._runs.records import TrialRecord
from replaybox._values import describe
from replaybox._values.diff import MISSING, Path, differences, dotted

_MOST_VALUES = 300


class StateChange(NamedTuple):
    """One changed value, or one row or table that came or went."""

    kind: str
    """What happened, in words that name no single row: "changed orders.*.status"."""
    place: str = ""
    value: Any = MISSING
    """What is now at the place, as it is stored."""


def state_changes(trial: TrialRecord) -> Iterator[StateChange]:
    for number, (path, before, after) in enumerate(_differences(trial)):
        table, is_value_told = path[0], number < _MOST_VALUES
        if len(path) == 1:
            yield StateChange(f"{'dropped' if after is MISSING else 'created'} the table {table}")
        elif len(path) > 2 and not (isinstance(path[2], int) and MISSING in (before, after)):
            value = describe(after) if is_value_told and after is not MISSING else MISSING
            yield StateChange(f"changed {table}.*.{path[2]}", dotted(path), value)
        elif after is MISSING:
            yield StateChange(f"deleted a row of {table}")
        else:
            yield StateChange(f"added a row to {table}")
            # A new row's key is often generated, so its values are told without it.
            for column, value in after.items() if is_value_told and isinstance(after, dict) else ():
                yield StateChange("", f"a new row of {table} with {column}", describe(value))


def _differences(trial: TrialRecord) -> Iterator[tuple[Path, Any, Any]]:
    if trial.final.database and (database := trial.final.restore().database) is not None:
        yield from database.at_start().differences(database)
    if trial.initial.local != trial.final.local:  # The tables of SQLite files are kept with `trial.state`.
        before, after = (state.restore().local.values for state in (trial.initial, trial.final))
        for name in {**before, **after}:
            sides = before.get(name, []), after.get(name, [])
            if all(isinstance(side, list) and all(isinstance(row, dict) for row in islice(side, 1)) for side in sides):
                yield from differences(*sides, (name,))
