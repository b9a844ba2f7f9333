"""Fill in the page's template with the run's scores and the data that page.js opens for each task."""

import base64
import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from replaybox._cassette.lines import to_json
from replaybox._files import shown
from replaybox._reports import comparison, numbers, variants
from replaybox._reports.commands import repro_command, resume_command
from replaybox._reports.divergence import divergence, matched_call
from replaybox._reports.ordering import worst_first
from replaybox._reports.page.plot import plot
from replaybox._reports.terminal import one_line, printable
from replaybox._reports.transcript import (
    Row,
    answer_text,
    change_rows,
    event_rows,
    further_detail,
    grade_rows,
    source_text,
)
from replaybox._reports.usage import usage_sentence, usage_text
from replaybox._runs.records import TrialRecord, Verdict, usage_of
from replaybox._runs.store import Run
from replaybox._scores.result import Result, TaskResult
from replaybox._scores.variants import severity
from replaybox._values import Json

_LONGEST_TEXT = 20_000
_MOST_CHANGES = 200


def page_html(run: Run, result: Result) -> str:
    template, style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "page.js")
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {each.__name__: each for each in (numbers.span, numbers.between, numbers.count, one_line)}
    prompts = {task.id: task.prompt for task in run.info.tasks}
    argument = shown(run.folder)
    unresolved = [each for each in run.summaries() if each.verdict == "unresolved"]
    tags = sorted(Counter(tag for task in result.tasks for tag in set(task.tags)).items())
    worst = variants.worst_part(run, result)[1]
    parts = variants.with_scores(run, result)
    views = [
        _task_view(part, task, prompts[task.id], variants.variant_title(scores) if result.variants else "")
        for part, scores in sorted(parts, key=lambda pair: severity(pair[1]))
        for task in worst_first(scores.tasks)
    ]
    html = environment.from_string(template).render(
        result=result,
        started=run.info.started,
        tally=numbers.tally(result),
        spent=usage_sentence(worst.usage),
        resume=resume_command(run, argument, result),
        advice=Counter(each.advice for each in unresolved if each.advice).most_common(3),
        plot=plot(result),
        views=views,
        variants=variants,
        worst=worst,
        is_unresolved=any(scores.unresolved for _, scores in parts),
        shapes=Counter(view.task.shape for view in views),
        tags=tags,
        tag_numbers={tag: number for number, (tag, _) in enumerate(tags)},
        compared=comparison,
        style=Markup(style),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return printable(html)


class TaskView(NamedTuple):
    """What the page holds of one task: its row of the grid, and its trials as JSON."""

    task: TaskResult
    verdicts: list[Verdict]
    differences: list[str]
    data: Markup
    variant: str


class _RowTable:
    """Numbers the distinct rows of a task, so that the page holds each once. Trials share most of theirs."""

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
        return "write" if call.write else "read", row.text, answer_text(call.answer), source_text(call), same


def _task_view(run: Run, task: TaskResult, prompt: str, variant: str) -> TaskView:
    argument = shown(run.folder)
    trials = {trial.index: trial for trial in run.trials(task.id)}
    differences = divergence(trials.values(), live=run.info.mode == "live")
    rows = _RowTable()
    changes: dict[bytes, list[int]] = {}

    def described(trial: TrialRecord) -> Json:
        if (states := to_json([trial.initial, trial.final])) not in changes:
            changes[states] = rows.add(_shortened(change_rows(trial)), trial)
        return {
            "verdict": trial.verdict,
            "reason": _page_text(trial.reason),
            "took": _page_text(usage_text(usage_of([trial]))),
            "detail": _page_text(further_detail(trial)),
            "events": rows.add(event_rows(trial), trial),
            "changes": changes[states],
            "grades": rows.add(grade_rows(trial), trial),
            "command": repro_command(run, argument, task.id, trial.index),
        }

    spent = [usage_text(task.usage)] if task.usage.trials else []
    data = {
        "id": task.id,
        "variant": variant,
        "facts": [task.kind, task.shape, f"{task.passed}/{task.n} passed", *map(_page_text, (*task.tags, *spent))],
        "prompt": _page_text(prompt),
        "differences": list(map(_page_text, differences)),
        "trials": [described(trials[index]) if index in trials else None for index in range(task.n)],
        "rows": [[_page_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows.numbers],
    }
    verdicts: list[Verdict] = [trials[index].verdict if index in trials else "unresolved" for index in range(task.n)]
    # With no "<" in it, nothing in the JSON can end its script element.
    return TaskView(task, verdicts, differences, Markup(to_json(data).decode().replace("<", "\\u003c")), variant)


def _shortened(rows: list[Row]) -> list[Row]:
    more = len(rows) - _MOST_CHANGES
    return rows if more <= 0 else [*rows[:_MOST_CHANGES], Row("...", f"{more:,} more: see `sandbox show`")]


def _page_text(text: str) -> str:
    more = len(text) - _LONGEST_TEXT
    return printable(text if more <= 0 else f"{text[:_LONGEST_TEXT]}... ({more:,} more characters: see `sandbox show`)")
