"""Measure a run's graders against a person's labels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from replaybox._errors import SandboxError
from replaybox._regrading.labels import Labels, Subject
from replaybox._runs.records import TrialId
from replaybox._runs.store import Run
from replaybox._scores.statistics import interval


class Agreement(BaseModel):
    """One grader, or the trial's verdict, beside the labels."""

    trials: int
    """Labelled trials on which it gave a verdict."""
    undecided: int
    """Labelled trials on which it gave none."""
    agreement: float | None
    agreement_interval: tuple[float, float] | None
    kappa: float | None
    """Cohen's: agreement beyond chance. None if both always gave one and the same verdict."""
    labelled_pass: int
    labelled_fail: int
    false_passes: list[TrialId]
    false_fails: list[TrialId]


class Calibration(BaseModel):
    """A run's graders beside the labels."""

    labels: int
    verdict: Agreement | None
    """All of a task's graders together. None if every label is for a single grader."""
    graders: dict[str, Agreement]


class _Pair(NamedTuple):
    """A person's label and a grader's verdict on one trial."""

    trial: TrialId
    label: bool
    grade: bool | None


def calibrate(run: Run, labels: Labels) -> Calibration:
    """A grader is held to the label given for it, or else to the one for the whole trial."""
    if not labels:
        raise SandboxError("This run has no labels yet. Give some with `sandbox label`, or pass a CSV with --labels.")
    whole: list[_Pair] = []
    by_grader: dict[str, list[_Pair]] = defaultdict(list)
    for id in sorted({(subject.task, subject.trial) for subject in labels}):
        trial, overall = run.trial(*id), labels.get(Subject(*id))
        if overall is not None:
            whole.append(_Pair(id, overall, None if trial.verdict == "unresolved" else trial.verdict == "passed"))
        for grade in trial.grades:
            if (label := labels.get(Subject(*id, grade.grader), overall)) is not None:
                by_grader[grade.grader].append(_Pair(id, label, grade.passed))
    return Calibration(
        labels=len(labels),
        verdict=_agreement(whole) if whole else None,
        graders={name: _agreement(pairs) for name, pairs in by_grader.items()},
    )


def _agreement(pairs: Sequence[_Pair]) -> Agreement:
    decided = [pair for pair in pairs if pair.grade is not None]
    n, agreed = len(decided), sum(pair.label == pair.grade for pair in decided)
    labelled_pass, graded_pass = sum(pair.label for pair in decided), sum(bool(pair.grade) for pair in decided)
    by_chance = labelled_pass * graded_pass + (n - labelled_pass) * (n - graded_pass)  # Out of n squared.
    return Agreement(
        trials=n,
        undecided=len(pairs) - n,
        agreement=agreed / n if n else None,
        agreement_interval=interval(agreed / n, agreed / n, [n], 1) if n else None,
        kappa=(agreed * n - by_chance) / (n * n - by_chance) if by_chance < n * n else None,
        labelled_pass=labelled_pass,
        labelled_fail=n - labelled_pass,
        false_passes=[pair.trial for pair in decided if pair.grade and not pair.label],
        false_fails=[pair.trial for pair in decided if pair.label and not pair.grade],
    )
