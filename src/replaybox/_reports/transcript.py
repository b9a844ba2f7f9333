"""Tell one trial as rows of text, and print them. The page and JUnit show the same rows."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from textwrap import indent, wrap
from typing import NamedTuple, cast

from rich.console import Console

from replaybox._cassette.lines import Answer, from_json
from replaybox._data.task import Task
from replaybox._data.transcript import Call, Message
from replaybox._errors import CassetteMiss
from replaybox._listing import clip
from replaybox._reports.numbers import count
from replaybox._reports.terminal import STYLES, Line, line_width, print_lines, printable
from replaybox._reports.usage import usage_text
from replaybox._runs.records import TrialRecord, usage_of
from replaybox._values import describe, render
from replaybox._values.diff import MISSING

_GRADE_WORDS = {True: "pass", False: "FAIL", None: "error"}
_VERBS = {"yields": "yielded ", "result": "", "error": "raised "}
_BRIEF_WIDTH = 300
_BRIEF_ROWS = 30
_MARGIN = 12
_LONGEST_WRAPPED = 5000


class Row(NamedTuple):
    """One labelled line of a transcript. The row of a call also holds the call, for its answer."""

    label: str
    text: str
    call: Call | None = None


def answer_text(answer: Answer | None) -> str:
    if answer is None:
        return "no answer"
    return ", ".join(verb + _rendered(bytes(raw)) for part, verb in _VERBS.items() if (raw := getattr(answer, part)))


def source_text(call: Call) -> str:
    if not call.fault:
        return call.source
    return f"fault {call.fault}" + (", after the call took effect" if call.effect else "")


def output_text(trial: TrialRecord) -> str:
    return trial.output if isinstance(trial.output, str) else render(trial.output)


def event_rows(trial: TrialRecord) -> Iterator[Row]:
    """The transcript, then the final answer."""
    for event in trial.transcript:
        if isinstance(event, Call):
            yield Row("call", str(event), event)
        else:
            yield Row(event.role if isinstance(event, Message) else "note", event.text)
    if trial.finished:
        yield Row("output", output_text(trial))


def change_rows(trial: TrialRecord) -> list[Row]:
    """How the final state differs from the first, or why that is not known."""
    if trial.initial == trial.final and not trial.final.missing:
        return [Row("state", "unchanged")] if trial.final.snapshot or trial.final.local or trial.final.files else []
    try:
        changes = trial.outcome(cast(Task, None)).changes  # Only graders read the task.
    except CassetteMiss as miss:
        return [Row("state", f"not known: {str(miss).splitlines()[0]}")]
    rows = [Row("changed", f"{path}: {_value(old)} -> {_value(new)}") for path, (old, new) in changes.items()]
    return rows or [Row("state", "unchanged")]


def grade_rows(trial: TrialRecord) -> list[Row]:
    # A reason is usually worded for the failure, so beside a pass it would mislead.
    return [
        Row(_GRADE_WORDS[each.passed], each.grader + (f": {each.reason}" if each.reason and not each.passed else ""))
        for each in trial.grades
    ]


def further_detail(trial: TrialRecord) -> str:
    """A traceback or the whole story of a miss, unless it only repeats a reason."""
    return "" if trial.detail in (trial.reason, *(grade.reason for grade in trial.grades)) else trial.detail


def trial_lines(trial: TrialRecord, prompt: str, *, brief: bool = False, screen: int = sys.maxsize) -> Iterator[Line]:
    """`brief` cuts long texts, the middle of a long transcript, and the turns that repeat the prompt and the output.

    Rows wrap at `screen` columns.
    """
    reason = f": {trial.reason}" if trial.reason else ""
    yield (f"{trial.task}, trial {trial.index}: ", "bold"), (trial.verdict, STYLES[trial.verdict]), (reason, "")
    events = list(event_rows(trial))
    if brief and (asked := Row("user", prompt)) in events:
        events.remove(asked)
    if brief and trial.finished and events[-2:-1] == [Row("assistant", events[-1].text)]:
        del events[-2]
    for rows in ([Row("prompt", prompt)], events, change_rows(trial), grade_rows(trial)):
        if brief and len(rows) > _BRIEF_ROWS + 1:
            half = _BRIEF_ROWS // 2
            rows[half:-half] = [Row("...", f"{count(len(rows) - _BRIEF_ROWS, 'more row')}: see `sandbox show`")]
        for row in rows:
            yield from row_lines(row, _BRIEF_WIDTH if brief else None, screen)
    if not brief and (trial.model or trial.judge_cost or trial.judge_unpriced):
        yield from row_lines(Row("took", usage_text(usage_of([trial]))), None, screen)
    if detail := further_detail(trial):
        yield [("\n" + indent(detail, "  "), "")]


def row_lines(row: Row, width: int | None = None, screen: int = sys.maxsize) -> Iterator[Line]:
    yield _labelled(row.label, clip(row.text, width), screen)
    if row.call:
        source = f"  [{source_text(row.call)}]"
        yield *_labelled("", f"-> {clip(answer_text(row.call.answer), width)}", screen - len(source)), (source, "dim")


def print_trial(console: Console, trial: TrialRecord, prompt: str, *, brief: bool = False) -> None:
    print_lines(console, trial_lines(trial, prompt, brief=brief, screen=line_width(console)))


@lru_cache(maxsize=256)  # A task's trials mostly get the same answers.
def _rendered(text: bytes) -> str:
    return render(from_json(text))


def _value(value: object) -> str:
    return repr(value) if value is MISSING else render(describe(value))


def _labelled(label: str, text: str, screen: int) -> Line:
    room, lines = max(screen - _MARGIN, 20), []
    for line in printable(text).split("\n"):
        lines += wrap(line, room) if room < len(line) < _LONGEST_WRAPPED else [line]
    return (f"  {label} ".ljust(_MARGIN), "dim"), (("\n" + " " * _MARGIN).join(lines), "")
