"""Gather what the page holds of one task: its row of the grid, and the JSON from which page.js shows its trials."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from markupsafe import Markup

from replaybox._cassette.lines import to_json
from replaybox._data.transcript import Call, call_text
from replaybox._files import shown
from replaybox._reports.commands import repro_command
from replaybox._reports.divergence import divergence, matched_call
from replaybox._reports.terminal import printable
from replaybox._reports.transcript import (
    Row,
    answer_text,
    change_rows,
    event_rows,
    further_detail,
    grade_rows,
    source_text,
)
from replaybox._reports.usage import usage_text
from replaybox._runs.records import TrialRecord, Verdict, usage_of
from replaybox._runs.store import Run
from replaybox._scores.result import TaskResult
from replaybox._values import Json, render
lazy from replaybox._integrations.http.bodies import BODY_FIELDS
lazy from replaybox._integrations.http.endpoints import INCIDENTAL, whole_url

_LONGEST_TEXT = 20_000
_MOST_CHANGES = 200
_URL = re.compile(r"https?://")


class _TrialFacets(NamedTuple):
    """What the filters know of a trial."""

    verdict: Verdict
    cause: str
    sources: list[str]

    @property
    def ending(self) -> str:
        return f"{self.verdict}: {self.cause}" if self.cause else self.verdict


class _TaskView(NamedTuple):
    """One task under one variant."""

    task: TaskResult
    variant: str
    trials: list[_TrialFacets]
    differences: list[str]
    data: Markup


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
        return "write" if call.write else "read", *_call_and_answer(call), source_text(call), same


def task_view(run: Run, task: TaskResult, prompt: str, variant: str, resume: str) -> _TaskView:
    """`resume` is the command that finishes the run's unresolved trials."""
    argument = shown(run.folder)
    trials = {trial.index: trial for trial in run.trials(task.id)}
    facets = [_facets(trials.get(index)) for index in range(task.n)]
    differences = divergence(trials.values(), live=run.info.mode == "live")
    rows = _RowTable()
    changes: dict[bytes, list[int]] = {}

    def described(index: int) -> Json:
        known, trial = facets[index], trials.get(index)
        command = resume if known.verdict == "unresolved" else repro_command(run, argument, task.id, index)
        head = {"verdict": known.verdict, "ending": known.ending, "sources": known.sources, "command": command}
        if trial is None:
            return head | {"facts": "", "events": [], "changes": [], "grades": []}
        if (states := to_json([trial.initial, trial.final])) not in changes:
            changes[states] = rows.add(_shortened(change_rows(trial)), trial)
        return head | {
            "reason": _page_text(trial.reason),
            "facts": _page_text(" · ".join(_facts(trial))),
            "detail": _page_text(further_detail(trial)),
            "advice": _page_text(trial.advice if known.verdict == "unresolved" else ""),
            "events": rows.add(event_rows(trial), trial),
            "changes": changes[states],
            "grades": rows.add(sorted(grade_rows(trial), key=lambda row: row.label == "pass"), trial),
        }

    spent = [usage_text(task.usage)] if task.usage.trials else []
    data = {
        "facts": [task.kind, task.shape, f"{task.passed}/{task.n} passed", *map(_page_text, (*task.tags, *spent))],
        "tags": list(map(printable, task.tags)),
        "prompt": _page_text(prompt),
        "differences": list(map(_page_text, differences)),
        "trials": list(map(described, range(task.n))),
        "rows": [[_page_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows.numbers],
    }
    # With no "<" in it, nothing in the JSON can end its script element.
    return _TaskView(task, variant, facets, differences, Markup(to_json(data).decode().replace("<", "\\u003c")))


def _facets(trial: TrialRecord | None) -> _TrialFacets:
    if trial is None:
        return _TrialFacets("unresolved", "not run", [])
    sources = {each.source for call in trial.calls for each in (call, call.effective)}
    if trial.simulated:  # A simulator may have given only the final state.
        sources.add("simulator")
    return _TrialFacets(trial.verdict, trial.cause, sorted(sources))


def _facts(trial: TrialRecord) -> list[str]:
    facts = [trial.model] if trial.model else []
    if trial.input_tokens or trial.output_tokens:
        facts.append(f"{trial.input_tokens:,} tokens in, {trial.output_tokens:,} out")
    facts.append(usage_text(usage_of([trial])))
    if trial.simulated:
        facts.append(f"rests on {'an unchecked' if trial.simulated_unchecked else 'a'} simulator")
    if trial.struck:
        facts.append("struck by the fault")
    return facts


def _shortened(rows: list[Row]) -> list[Row]:
    more = len(rows) - _MOST_CHANGES
    return rows if more <= 0 else [*rows[:_MOST_CHANGES], Row("...", f"{more:,} more: see `sandbox show`")]


def _page_text(text: str) -> str:
    more = len(text) - _LONGEST_TEXT
    return printable(text if more <= 0 else f"{text[:_LONGEST_TEXT]}... ({more:,} more characters: see `sandbox show`)")


def _call_and_answer(call: Call) -> tuple[str, str]:
    """An HTTP call as its request and response, without the fields that only the recorder needs.

    Any other call is written as in the terminal.
    """
    args = call.encoded_args
    method, url = args.get("method"), args.get("url")
    if isinstance(method, str) and isinstance(url, str) and _URL.match(url):
        result = call.answer.data().get("result") if call.answer else None
        response = result if isinstance(result, dict) and type(result.get("status")) is int else {}
        # A function may take a method and a URL too, but its name has no space and its answer no stored headers.
        if (" " in call.tool or "headers" in response) and isinstance(args.get("fields", {}), dict):
            sent = {name: args[name] for name in ("query", "headers", *BODY_FIELDS) if args.get(name, {}) != {}}
            request = f"{method} {whole_url(args)}{_parts(sent)}"
            named = request if " " in call.tool else f"{call.tool}: {request}"
            if not response:
                return named, answer_text(call.answer)
            got = {name: value for name, value in response.items() if name not in ("status", *INCIDENTAL)}
            return named, f"{response['status']}{_parts(got)}"
    return call_text(call.tool, args), answer_text(call.answer)


def _parts(fields: dict[str, Json]) -> str:
    return "".join(f" {name}={render(value)}" for name, value in fields.items())
