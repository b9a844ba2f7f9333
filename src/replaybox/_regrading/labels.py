"""A person's verdicts on trials: pick the trials to label, read labels from CSV, and keep them in the run's folder."""

import random
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from replaybox._cassette.lines import from_json, to_json
from replaybox._errors import SandboxError
from replaybox._files import digest, disk_errors, read_if_present, shown
from replaybox._runs.records import TrialRecord
from replaybox._runs.store import Run
from replaybox._tables import read_table
from replaybox._validation import suggestion

LABELS = "labels.jsonl"
COLUMNS = ("task", "trial", "verdict", "grader", "fingerprint")
_VERDICTS = dict.fromkeys(("pass", "passed", "p", "yes", "y", "true", "1"), True) | dict.fromkeys(
    ("fail", "failed", "f", "no", "n", "false", "0"), False
)
_WHOLE_NUMBER = re.compile(r"(\d{1,9})([.,]0{1,2})?")


class Subject(NamedTuple):
    """What a label is about: a trial as a whole, or the one question that a grader asks of it."""

    task: str
    trial: int
    grader: str = ""


Labels = dict[Subject, bool]


class _Saved(msgspec.Struct, omit_defaults=True):
    """A line of `labels.jsonl`."""

    task: str
    trial: int
    passed: bool
    fingerprint: str
    grader: str = ""


def fingerprint(trial: TrialRecord) -> str:
    """Ties a label to what the person saw. It starts with a letter, so that a spreadsheet leaves it alone."""
    seen = to_json([trial.task, trial.index, trial.transcript, trial.output, trial.final])
    return "t" + digest(to_json(from_json(seen)))


def sample(run: Run, size: int, labelled: Labels, grader: str = "", seed: int = 0) -> list[TrialRecord]:
    """Unlabelled trials that a grader decided, drawn evenly: favouring failures would skew the agreement."""
    graded = [(trial.task, trial.index, [g.grader for g in trial.grades]) for trial in run.trials() if trial.finished]
    known = dict.fromkeys(name for *_, names in graded for name in names)
    if grader and grader not in known:
        raise SandboxError(f"The run has no grader {grader!r}. {suggestion(grader, known)}")
    subjects = [Subject(task, index, grader) for task, index, names in graded if not grader or grader in names]
    random.Random(seed).shuffle(subjects)
    unlabelled = [each for each in subjects if each not in labelled]
    return [run.trial(each.task, each.trial) for each in unlabelled[:size]]


def load_labels(run: Run) -> Labels:
    """The run's saved labels, but for those of an earlier run that had the same folder. The latest on a trial holds."""
    path = run.folder / LABELS
    if not (lines := read_if_present(path).splitlines()):
        return {}
    current, labels = {fingerprint(trial) for trial in run.trials()}, {}
    for number, line in enumerate(lines, 1):
        try:
            saved = msgspec.json.decode(line, type=_Saved) if line.strip() else None
        except ValueError as error:
            raise SandboxError(f"{shown(path)} line {number} is damaged ({error}). Delete the line.") from None
        if saved and saved.fingerprint in current:
            labels[Subject(saved.task, saved.trial, saved.grader)] = saved.passed
    return labels


def add_labels(run: Run, labels: Labels) -> None:
    saved = [
        _Saved(task, index, passed, fingerprint(run.trial(task, index)), grader)
        for (task, index, grader), passed in labels.items()
    ]
    path = run.folder / LABELS
    with disk_errors("write", path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):  # An editor may have left the last line unended.
            file.write(b"\n")
        file.write(msgspec.json.Encoder().encode_lines(saved))


def read_labels(run: Run, path: Path, grader: str = "") -> Labels:
    """Labels from a person's CSV. `grader` applies to the rows that name none."""
    ids = {task.id.strip(): task.id for task in run.info.tasks}
    labels: Labels = {}
    lines: dict[Subject, int] = {}
    for line, row in read_table(path, COLUMNS[:3]).rows:
        if not row["verdict"]:
            continue
        try:
            subject, passed = _label(run, ids, row | {"grader": row.get("grader") or grader})
            if labels.setdefault(subject, passed) != passed:
                raise SandboxError(f"line {lines[subject]} gives this trial the opposite verdict. Keep one of them.")
        except SandboxError as error:
            raise SandboxError(f"{shown(path)}, line {line}: {error}") from None
        lines[subject] = line
    if not labels:
        raise SandboxError(f"{shown(path)} holds no verdicts. Write pass or fail in its `verdict` column.")
    return labels


def _label(run: Run, ids: Mapping[str, str], row: Mapping[str, str]) -> tuple[Subject, bool]:
    if (passed := _VERDICTS.get(row["verdict"].lower())) is None:
        raise SandboxError(
            f"the verdict {row['verdict']!r} is neither pass nor fail. Leave it empty to skip the trial."
        )
    if not (index := _WHOLE_NUMBER.fullmatch(row["trial"])):
        raise SandboxError(f"the trial {row['trial']!r} is not a whole number. Trials count from 0.")
    trial = run.trial(_one_of(ids, row["task"], "The run has no task"), int(index[1]))
    if row.get("fingerprint") and row["fingerprint"].lower() != fingerprint(trial):
        raise SandboxError("this row is about a trial of another run. Pass the run that the file was exported from.")
    graders = {"": ""} | {grade.grader: grade.grader for grade in trial.grades}
    grader = _one_of(graders, row["grader"], "This trial has no grader")
    return Subject(trial.task, trial.index, grader), passed


def _one_of(names: Mapping[str, str], cell: str, complaint: str) -> str:
    # An exported cell that could pass for a formula has an apostrophe before it.
    for spelling in (cell, cell.removeprefix("'")):
        if spelling in names:
            return names[spelling]
    raise SandboxError(f"{complaint} {cell!r}. {suggestion(cell, filter(None, names))}")
