"""Print a run beside its baseline. The gate's own line is the caller's to print."""

from collections.abc import Iterator

from rich.console import Console

from replaybox._listing import some_of
from replaybox._reports.numbers import count, number, span
from replaybox._reports.terminal import one_line, print_table, say
from replaybox._reports.usage import usage_changes
from replaybox._scores.result import KINDS, Comparison, KindComparison, TaskResult

_MOST_TASKS = 30
_VERDICTS = {None: "never gates", "passed": "no drop detected", "failed": "DROPPED", "unresolved": "cannot tell"}
_SOURCES = {"environment": "the environment", "model and prompt": "the model and prompt", "unknown": "not known"}


def print_comparison(console: Console, comparison: Comparison, variant: str = "") -> None:
    say(console, f"Against the baseline{variant and f', with {variant}'}:", "bold")
    print_table(console, kind_rows(comparison), "<>>>><")
    if comparison.moved:
        say(console)
        print_table(console, moved_rows(comparison), "<<>><")
    if len(comparison.moved) > _MOST_TASKS:
        say(console, f"and {len(comparison.moved) - _MOST_TASKS:,} more; --json lists them all")
    say(console, "\n".join(["", *remarks(comparison)]))
    if comparison.variance:
        say(console)
        print_table(console, variance_rows(comparison), "<<><")


def kind_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """A header, then a row for each kind. The other tables here also start with their header."""
    k = comparison.k
    rows = [
        (_name(kind), str(kind.tasks), span(kind.old, 3), span(kind.new, 3), _p(kind), _verdict(kind, comparison))
        for kind in comparison.kinds
    ]
    return [("kind", "tasks", f"old pass^{k}", f"new pass^{k}", "p", ""), *rows]


def moved_rows(comparison: Comparison, most: int | None = _MOST_TASKS) -> list[tuple[str, ...]]:
    rows = [
        (task.id, task.kind, passes(task.old), passes(task.new), f"DROPPED (p={task.p:.2g})" if task.dropped else "")
        for task in sorted(comparison.moved, key=lambda task: not task.dropped)[:most]
    ]
    return [("moved", "kind", "old", "new", ""), *rows]


def variance_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    rows = [
        (
            task.id,
            text,
            passes(task.live),
            passes(task.replayed) + (" (could be chance)" if task.could_be_chance else ""),
        )
        for source, text in _SOURCES.items()
        for task in comparison.variance or ()
        if task.source == source
    ]
    return [("flaky task", "its variance comes from", "live", "replayed"), *rows]


def remarks(comparison: Comparison) -> Iterator[str]:
    """The mean, what else changed, and what the tests could not have seen."""
    yield f"Pass rate {span(comparison.old_pass_rate, 3)} -> {span(comparison.new_pass_rate, 3)}"
    yield from usage_changes(comparison.old_usage, comparison.new_usage)
    if not comparison.moved:
        yield "No task moved."
    if comparison.variance == ():
        yield "No task is flaky, live or replayed."
    if comparison.added:
        yield f"Added, and so not compared: {some_of(comparison.added, _MOST_TASKS)}"
    if comparison.removed:
        yield f"Removed: {some_of(comparison.removed, _MOST_TASKS)}"
    for name, (old, new) in comparison.changed.items():
        yield one_line(f"Changed {name}: {old or '(none)'} -> {new or '(none)'}")
    yield from _blind_spots(comparison)


def _name(kind: KindComparison) -> str:
    return kind.kind if kind.kind in KINDS else "both kinds"


def _verdict(kind: KindComparison, comparison: Comparison) -> str:
    """One task's drop fails its kind's gate, even if the kind as a whole has risen."""
    dropped = sum(task.dropped and (task.kind == kind.kind or kind.kind not in KINDS) for task in comparison.moved)
    return f"{count(dropped, 'task')} DROPPED" if dropped and kind.gate == "failed" else _VERDICTS[kind.gate]


def _p(kind: KindComparison) -> str:
    return "" if kind.p is None else " to ".join(dict.fromkeys(f"{p:.2g}" for p in (kind.p.low, kind.p.high)))


def passes(task: TaskResult) -> str:
    return f"{task.passed}/{task.n}" + (f" ({task.unresolved} unresolved)" if task.unresolved else "")


def _blind_spots(comparison: Comparison) -> Iterator[str]:
    for kind in comparison.kinds:
        if kind.too_few_trials:
            yield f"Too few trials to detect even a dead task: {some_of(kind.too_few_trials)}"
        elif comparison.gate == "passed" and kind.unseen_drop is not None:
            drops = [f"pass^{comparison.k} falling by about {number(kind.unseen_drop)}"] if kind.unseen_drop else []
            if kind.unseen_task_drop:
                drops.append(f"one solid task failing {kind.unseen_task_drop:.0%} of its trials")
            if drops:
                yield f"Could go unseen in the {kind.kind} tasks: {', or '.join(drops)}."
