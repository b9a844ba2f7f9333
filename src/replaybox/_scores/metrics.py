"""Turn tasks' counts into ranges, counting unresolved trials once as failures and once as passes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from replaybox._scores.result import CurvePoint, Range, Shape
from replaybox._scores.statistics import mean_all_pass, mean_all_pass_curve


class Counted(Protocol):
    """A task's trials. Those that neither passed nor failed are unresolved."""

    @property
    def n(self) -> int: ...
    @property
    def passed(self) -> int: ...
    @property
    def failed(self) -> int: ...


class _Cases(NamedTuple):
    """(n, c) for each task, in the worst and the best case."""

    worst: list[tuple[int, int]]
    best: list[tuple[int, int]]


def _passes(tasks: Sequence[Counted]) -> _Cases:
    return _Cases([(task.n, task.passed) for task in tasks], [(task.n, task.n - task.failed) for task in tasks])


def _failures(tasks: Sequence[Counted]) -> _Cases:
    return _Cases(*([(n, n - c) for n, c in case] for case in _passes(tasks)))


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
