"""What the page holds of one task: a row of the grid, and the data that page.js opens."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from markupsafe import Markup

from replaybox._cassette.lines import to_json
from replaybox._reports.commands import repro_command
from replaybox._reports.divergence import divergence
from replaybox._reports.features import matched_call
from replaybox._reports.terminal import printable
from replaybox._reports.transcript import Row, answer_text, change_rows, event_rows, further_detail, grade_rows
from replaybox._runs.records import TrialRecord, Verdict
from replaybox._runs.store import Run
from replaybox._scores.result import TaskResult
from replaybox._values import Json

_LONGEST_TEXT = 20_000
_MOST_CHANGES = 200


class TaskView(NamedTuple):
    task: TaskResult
    verdicts: list[Verdict]
    differences: list[str]
    data: Markup


class _Rows:
    """Each distinct row once: a task's trials share most of theirs."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[Json, ...], int] = {}
        self._calls: dict[Hashable, int] = {}

    def add(self, rows: Iterable[Row], trial: TrialRecord) -> list[int]:
        return [self.numbers.setdefault(self._cells(row, trial), len(self.numbers)) for row in rows]

    def _cells(self, row: Row, trial: TrialRecord) -> tuple[Json, ...]:
        if (call := row.call) is None:
            return row.label, row.text
        # Calls that differ only in ignored arguments get one number, so that the page does not mark them as differing.
        same = self._calls.setdefault(matched_call(call, trial.ignored).identity, len(self._calls))
        return "write" if call.write else "read", row.text, answer_text(call.answer), call.source, same


def task_view(run: Run, argument: str, task: TaskResult, prompt: str) -> TaskView:
    """`argument` names the run in commands."""
    trials = {trial.index: trial for trial in run.trials(task.id)}
    differences = divergence(trials.values(), live=run.info.mode == "live")
    rows = _Rows()
    changes: dict[bytes, list[int]] = {}

    def described(trial: TrialRecord) -> Json:
        if (states := to_json([trial.initial, trial.final])) not in changes:
            changes[states] = rows.add(_shortened(change_rows(trial)), trial)
        return {
            "verdict": trial.verdict,
            "reason": _shown(trial.reason),
            "detail": _shown(further_detail(trial)),
            "events": rows.add(event_rows(trial), trial),
            "changes": changes[states],
            "grades": rows.add(grade_rows(trial), trial),
            "command": repro_command(run, argument, task.id, trial.index),
        }

    data = {
        "id": task.id,
        "facts": [task.kind, task.shape, f"{task.passed}/{task.n} passed", *map(_shown, task.tags)],
        "prompt": _shown(prompt),
        "differences": list(map(_shown, differences)),
        "trials": [described(trials[index]) if index in trials else None for index in range(task.n)],
        "rows": [[_shown(cell) if isinstance(cell, str) else cell for cell in row] for row in rows.numbers],
    }
    verdicts: list[Verdict] = [trials[index].verdict if index in trials else "unresolved" for index in range(task.n)]
    # With no "<" in it, nothing in the JSON can end its script element.
    return TaskView(task, verdicts, differences, Markup(to_json(data).decode().replace("<", "\\u003c")))


def _shortened(rows: list[Row]) -> list[Row]:
    more = len(rows) - _MOST_CHANGES
    return rows if more <= 0 else [*rows[:_MOST_CHANGES], Row("...", f"{more:,} more: see `sandbox show`")]


def _shown(text: str) -> str:
    more = len(text) - _LONGEST_TEXT
    return printable(text if more <= 0 else f"{text[:_LONGEST_TEXT]}... ({more:,} more characters: see `sandbox show`)")
