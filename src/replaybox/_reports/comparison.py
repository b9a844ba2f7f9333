"""Print a run beside its baseline. The gate's own line is the caller's to print."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Console

from replaybox._evaluation.gate import some_of
from replaybox._evaluation.result import Comparison, KindComparison, TaskChange, TaskResult, Variance
from replaybox._reports.columns import columns
from replaybox._reports.numbers import count, number, span
from replaybox._reports.terminal import one_line, safe

_MOST_TASKS = 30
_VERDICTS = {None: "never gates", "passed": "no drop detected", "failed": "DROPPED", "unresolved": "cannot tell"}
_SOURCES = {
    "environment": "Environment (flaky live, steady under replay)",
    "model and prompt": "Model and prompt (flaky under replay too)",
    "unknown": "Not known (unresolved trials hide it)",
}


def print_comparison(console: Console, comparison: Comparison) -> None:
    k = comparison.k
    rows = [("against the baseline", "tasks", f"old pass^{k}", f"new pass^{k}", "p", "")]
    rows += [
        (kind.kind, str(kind.tasks), span(kind.old, 3), span(kind.new, 3), _p(kind), _VERDICTS[kind.gate])
        for kind in comparison.kinds
    ]
    console.print(columns(rows, "<>>>><"))
    console.print(f"pass rate {span(comparison.old_pass_rate, 3)} -> {span(comparison.new_pass_rate, 3)}")
    console.print()
    _print_moved(console, comparison.moved)
    for line in (*_other_changes(comparison), *_blind_spots(comparison)):
        console.print(safe(line))
    if comparison.variance is not None:
        _print_variance(console, comparison.variance)


def _p(kind: KindComparison) -> str:
    return "" if kind.p is None else " to ".join(dict.fromkeys(f"{p:.2g}" for p in (kind.p.low, kind.p.high)))


def _passes(task: TaskResult) -> str:
    return f"{task.passed}/{task.n}" + (f" ({task.unresolved} unresolved)" if task.unresolved else "")


def _print_moved(console: Console, moved: Sequence[TaskChange]) -> None:
    if not moved:
        console.print("No task moved.")
        return
    first = sorted(moved, key=lambda task: not task.dropped)[:_MOST_TASKS]
    rows = [("moved", "kind", "old", "new", "")]
    rows += [
        (task.id, task.kind, _passes(task.old), _passes(task.new), f"DROPPED (p={task.p:.2g})" if task.dropped else "")
        for task in first
    ]
    console.print(columns(rows, "<<>><"))
    if len(moved) > len(first):
        console.print(f"and {len(moved) - len(first):,} more; --json lists them all")


def _other_changes(comparison: Comparison) -> Iterator[str]:
    if comparison.added:
        yield f"Added, and so not compared: {some_of(comparison.added, _MOST_TASKS)}"
    if comparison.removed:
        yield f"Removed: {some_of(comparison.removed, _MOST_TASKS)}"
    for name, (old, new) in comparison.changed.items():
        yield one_line(f"Changed {name}: {old or '(none)'} -> {new or '(none)'}")


def _blind_spots(comparison: Comparison) -> Iterator[str]:
    for kind in comparison.kinds:
        if kind.too_few_trials:
            yield f"Too few trials to detect even a dead task: {some_of(kind.too_few_trials)}"
        elif kind.gate == "passed" and kind.unseen_drop is not None and kind.unseen_task_drop is not None:
            yield (
                f"Could go unseen in the {kind.kind} tasks: pass^{comparison.k} falling by about "
                f"{number(kind.unseen_drop)}, or one solid task failing {kind.unseen_task_drop:.0%} of its trials."
            )


def _print_variance(console: Console, variance: Sequence[Variance]) -> None:
    console.print("\nWhere the variance comes from" if variance else "\nNo task is flaky in either run.", style="bold")
    for source, heading in _SOURCES.items():
        if not (tasks := [task for task in variance if task.source == source]):
            continue
        lines = [f"{heading}: {count(len(tasks), 'task')}"]
        for task in tasks:
            doubt = " (could be chance)" if task.could_be_chance else ""
            lines.append(f"  {one_line(task.id)}: live {_passes(task.live)}, replayed {_passes(task.replayed)}{doubt}")
        console.print(safe("\n".join(lines)))
