"""Decide whether a run may ship.

A gate fails only if it would with every unresolved trial a pass, and passes only if it would with every one a
failure. The gate against a baseline is in `comparison`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from replaybox._errors import SandboxError
from replaybox._listing import some_of
from replaybox._scores.metrics import hat_range
from replaybox._scores.result import GATING_KINDS, WORST_FIRST, Gate, Result, TaskResult


class Decision(NamedTuple):
    """A gate's verdict, and the phrase that follows "Gate failed: "."""

    gate: Gate
    reason: str


NOTHING_GATES = Decision("passed", "there are only capability tasks, which never gate")


def strictest(decisions: Sequence[Decision]) -> Decision:
    """The worst of several decisions, with the reasons of all that share it."""
    if not decisions:
        return NOTHING_GATES
    gate = min((decision.gate for decision in decisions), key=WORST_FIRST.index)
    return Decision(gate, "; ".join(dict.fromkeys(reason for verdict, reason in decisions if verdict == gate)))


def no_failures(tasks: Sequence[TaskResult]) -> Decision:
    """The default gate: every trial of every critical and regression task passes."""
    gating = [task for kind in GATING_KINDS for task in tasks if task.kind == kind]
    if failed := [task.id for task in gating if task.failed]:
        return Decision("failed", some_of(failed))
    if unresolved := [task.id for task in gating if task.unresolved]:
        return Decision("unresolved", f"unresolved trials in {some_of(unresolved)}")
    return Decision("passed", "every critical and regression trial passed") if gating else NOTHING_GATES


def check_minimum(minimum: float) -> None:
    """Raise unless `minimum` is a value that pass^k can have."""
    if not 0 <= minimum <= 1:
        raise SandboxError(f"--min-pass-k must be between 0 and 1, not {minimum}. For 90%, pass 0.9.")


def at_least(tasks: Sequence[TaskResult], k: int, minimum: float) -> Decision:
    """The critical tasks and the regression tasks each have a pass^k of `minimum` or more."""
    check_minimum(minimum)
    decisions = []
    for kind in GATING_KINDS:
        if not (group := [task for task in tasks if task.kind == kind]):
            continue
        value = hat_range(group, k)
        low, high = _beside(value.low, minimum), _beside(value.high, minimum)
        found = f"pass^{k} of the {kind} tasks is " + (low if low == high else f"{low} to {high}")
        if value.high < minimum:
            decisions.append(Decision("failed", f"{found}, below {minimum}"))
        elif value.low < minimum:
            decisions.append(Decision("unresolved", f"{found}, so unresolved trials decide if it reaches {minimum}"))
        else:
            decisions.append(Decision("passed", f"{found}, at least {minimum}"))
    return strictest(decisions)


def _beside(value: float, minimum: float) -> str:
    """`value` with enough digits that it reads as being on its true side of `minimum`, and of 1."""
    for digits in range(2, 17):
        rounded = round(value, digits)
        if (rounded < minimum, rounded < 1) == (value < minimum, value < 1):
            return f"{rounded:.{digits}f}"
    return repr(value)


def check_baseline(baseline: Result, suite_name: str, task_ids: Iterable[str], k: int) -> None:
    """Raise if a run of these tasks could not be compared with `baseline`."""
    if baseline.suite != suite_name:
        raise SandboxError(
            f"The baseline is from another suite: {baseline.suite!r}, not {suite_name!r}. Pass a run of {suite_name!r}."
        )
    wanted = set(task_ids)
    shared = [task for task in baseline.tasks if task.id in wanted]
    if not shared:
        raise SandboxError(
            f"The baseline has no task in common with this run: it holds {some_of(t.id for t in baseline.tasks)}. "
            "Pass a run of the same tasks, or make a new baseline."
        )
    gating = [task for task in shared if task.kind in GATING_KINDS]
    for group, trials in ((shared, "trials"), (gating, "critical and regression trials")):
        unresolved, total = sum(task.unresolved for task in group), sum(task.n for task in group)
        if 2 * unresolved > total:
            raise SandboxError(
                f"The baseline says too little to compare with: {unresolved:,} of its {total:,} {trials} are "
                "unresolved. Finish that run with --resume, or make a new baseline."
            )
    fewest = min(shared, key=lambda task: task.n)
    if fewest.n < k:
        raise SandboxError(
            f"The baseline has fewer than k={k} trials: {fewest.id} has {fewest.n}. "
            f"Make a new baseline with -n {k}, or pass -k {fewest.n}."
        )
