"""Write CSV that a spreadsheet opens as text."""

import csv
import io
from collections.abc import Iterable, Iterator

from replaybox._reports.terminal import printable
from replaybox._reports.transcript import output_text
from replaybox._reports.variants import with_scores
from replaybox._runs.store import Run
from replaybox._scores.result import Result

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_COLUMNS = ("task", "kind", "trial", "verdict", "cause", "reason", "calls", "seconds", "output", "simulated")
_COSTS = ("cost", "judge_cost")


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """Text that could start a formula gains a leading apostrophe. The byte-order mark tells Excel it is UTF-8."""
    file = io.StringIO()
    # All text is quoted: where the delimiter is ";", one inside a bare cell would start a new cell.
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return file.getvalue().encode("utf-8-sig")


def trials_csv(run: Run, result: Result) -> bytes:
    """A row for each planned trial, whether or not it ran."""
    if not result.variants:
        return csv_bytes([(*_COLUMNS, *_COSTS), *_rows(run, result)])
    rows: list[Iterable[object]] = [(*_COLUMNS, *_COSTS, "variant", "struck")]
    for part, scores in with_scores(run, result):
        struck = {(each.task, each.index) for each in part.summaries() if each.struck}
        for task, kind, index, *ending in _rows(part, scores):
            rows.append((task, kind, index, *ending, part.info.variant_name, "yes" * ((task, index) in struck)))
    return csv_bytes(rows)


def _rows(run: Run, result: Result) -> Iterator[tuple[object, ...]]:
    for task in result.tasks:
        trials = {trial.index: trial for trial in run.trials(task.id)}
        for index in range(task.n):
            ending: tuple[object, ...] = ("unresolved", "not run", *[""] * 7)
            if trial := trials.get(index):
                output = output_text(trial) if trial.finished else ""
                simulated = "unchecked" if trial.simulated_unchecked else "yes" if trial.simulated else ""
                ending = (trial.verdict, trial.cause, trial.reason, len(trial.calls), trial.seconds, output, simulated)
                ending += tuple("" if cost is None else cost for cost in (trial.cost, trial.judge_cost))
            yield ((task.id, task.kind, index, *ending))


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(_FORMULA_STARTS) else printable(value)
