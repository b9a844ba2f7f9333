"""Turn tasks' counts into ranges, counting unresolved trials once as failures and once as passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from replaybox._scores.result import CurvePoint, Range, Shape, TaskResult
from replaybox._scores.statistics import mean_all_pass, mean_all_pass_curve
from replaybox._scores.usage import NO_USAGE, Usage

Count = Annotated[int, Field(ge=0)]


@dataclass
class Tally:
    """What became of one task's trials. Those that neither passed nor failed are unresolved.

    The limits in the annotations are checked when it is read from a file.
    """

    id: str
    kind: Literal["critical", "regression", "capability"]
    n: Annotated[int, Field(ge=1, le=10_000_000)]
    passed: Count
    failed: Count
    tags: tuple[str, ...] = ()
    reason: str = ""
    reason_count: Count = 0
    first_failed: Count | None = None
    first_unresolved: Count | None = None
    simulated: Count = 0
    simulated_unchecked: Count = 0
    usage: Usage = NO_USAGE


type Counted = Tally | TaskResult


def _passes(tasks: Sequence[Counted]) -> list[list[tuple[int, int]]]:
    """The tasks' trials and passes in the worst case, and then in the best."""
    return [[(task.n, task.passed) for task in tasks], [(task.n, task.n - task.failed) for task in tasks]]


def _failures(tasks: Sequence[Counted]) -> list[list[tuple[int, int]]]:
    return [[(n, n - passes) for n, passes in case] for case in _passes(tasks)]


def hat_range(tasks: Sequence[Counted], k: int) -> Range:
    """The tasks' mean pass^k. At k=1 that is the pass rate."""
    low, high = (float(mean_all_pass(case, k)) for case in _passes(tasks))
    return Range(low=low, high=high)


def at_range(tasks: Sequence[Counted], k: int) -> Range:
    """The tasks' mean pass@k: the chance that not all k trials fail."""
    low, high = (float(1 - mean_all_pass(case, k)) for case in _failures(tasks))
    return Range(low=low, high=high)


def curve(tasks: Sequence[Counted]) -> list[CurvePoint]:
    """pass@k and pass^k for every k that all the tasks have trials for."""
    columns = [mean_all_pass_curve(case) for case in (*_passes(tasks), *_failures(tasks))]
    return [
        CurvePoint(k=k, pass_at_k=Range(low=1 - fail_worst, high=1 - fail_best), pass_hat_k=Range(low=low, high=high))
        for k, (low, high, fail_worst, fail_best) in enumerate(zip(*columns, strict=True), start=1)
    ]


def shape(task: Counted) -> Shape:
    """How a task behaves over its trials."""
    if task.passed == task.n:
        return "solid"
    if task.failed == task.n:
        return "broken"
    return "flaky" if task.passed and task.failed else "unresolved"
