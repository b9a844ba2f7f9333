"""Print one trial in full."""

from __future__ import annotations

from textwrap import indent

from rich.console import Console
from rich.text import Text

from replaybox._cassette.codec import render
from replaybox._cassette.lines import from_json
from replaybox._evaluation.records import TrialRecord
from replaybox._reports.terminal import STYLES, safe
from replaybox._sandbox.transcript import Call, Event, Message


def answer_text(call: Call) -> str:
    if call.answer is None:
        return "no answer"
    verbs = {"yields": "yielded ", "result": "", "error": "raised "}
    return ", ".join(
        verb + render(from_json(raw)) for part, verb in verbs.items() if (raw := getattr(call.answer, part))
    )


def print_trial(console: Console, trial: TrialRecord, prompt: str) -> None:
    heading = safe(f"{trial.task}, trial {trial.index}: ", "bold") + safe(trial.verdict, STYLES[trial.verdict])
    lines = [heading + safe(f": {trial.reason}" if trial.reason else ""), _row("prompt", prompt)]
    lines += [line for event in trial.transcript for line in _event(event)]
    if trial.finished:
        lines.append(_row("output", trial.output if isinstance(trial.output, str) else render(trial.output)))
    for grade in trial.grades:
        word = {True: "pass", False: "FAIL", None: "error"}[grade.passed]
        # A reason is usually worded for the failure, so beside a pass it would mislead.
        lines.append(_row(word, grade.grader + (f": {grade.reason}" if grade.reason and not grade.passed else "")))
    if trial.detail and trial.detail not in (trial.reason, *(grade.reason for grade in trial.grades)):
        lines += [Text(), safe(indent(trial.detail, "  "))]
    console.print(Text("\n").join(lines))


def _event(event: Event) -> list[Text]:
    if isinstance(event, Call):
        return [_row("call", str(event)), _row("", f"-> {answer_text(event)}") + Text(f"  [{event.source}]", "dim")]
    return [_row(event.role if isinstance(event, Message) else "note", event.text)]


def _row(label: str, text: str) -> Text:
    return safe(f"  {label:9} ", "dim") + safe(text.replace("\n", "\n" + " " * 12))
