"""Put the tasks that need attention first."""

from collections.abc import Iterable

from replaybox._scores.result import KINDS, TaskResult


def worst_first(tasks: Iterable[TaskResult]) -> list[TaskResult]:
    """Tasks that gate and did not pass, then other such tasks, then the solid ones; otherwise in the suite's order."""
    return sorted(tasks, key=lambda t: (t.shape == "solid", t.kind == "capability", not t.failed, KINDS.index(t.kind)))
