"""Put the tasks that need attention first."""

from collections.abc import Iterable

from replaybox._scores.result import GATING_KINDS, KINDS, Result, TaskResult


def worst_first(tasks: Iterable[TaskResult]) -> list[TaskResult]:
    """Tasks that gate and did not pass, then other such tasks, then the solid ones; otherwise in the suite's order."""
    return sorted(tasks, key=lambda t: (t.shape == "solid", t.kind == "capability", not t.failed, KINDS.index(t.kind)))


def failures_by_blame(result: Result, min_pass_k: float | None) -> list[tuple[str, int]]:
    """The task and index of each task's first failed trial. Those that failed the gate come before the others."""
    comparison = result.comparison
    moved = {each.id: each for each in comparison.moved} if comparison else {}
    alarms = {each.kind for each in comparison.kinds if each.gate == "failed"} if comparison else set()

    def innocence(task: TaskResult) -> tuple[bool, bool, bool]:
        change, gates = moved.get(task.id), task.kind in GATING_KINDS
        has_fallen = change is not None and task.pass_rate.high < change.old.pass_rate.low
        # An alarm that is for no single kind is for the gating kinds together.
        is_in_alarm = task.kind in alarms or (gates and bool(alarms) and alarms.isdisjoint(GATING_KINDS))
        is_below_minimum = gates and result.kinds[task.kind].pass_hat_k.high < (min_pass_k or 0)
        return not (change and change.dropped), not (has_fallen and is_in_alarm), not is_below_minimum

    tasks = sorted(worst_first(result.tasks), key=innocence)
    return [(task.id, task.first_failed) for task in tasks if task.first_failed is not None]
