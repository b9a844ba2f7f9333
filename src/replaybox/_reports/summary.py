"""Print a run's summary: each task, the totals, what went wrong, and the next step."""

from __future__ import annotations

import shlex
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from rich.console import Console

from replaybox._evaluation.scores.result import Result, TaskResult
from replaybox._evaluation.store import Run
from replaybox._reports.commands import repro_command, resume_command, run_argument
from replaybox._reports.comparison import print_comparison
from replaybox._reports.divergence import divergence
from replaybox._reports.numbers import between, count, scores_header, scores_row, span
from replaybox._reports.ordering import worst_first
from replaybox._reports.terminal import STYLES, Line, columns, line_width, one_line, print_lines, safe, table
from replaybox._reports.transcript import print_trial

_MOST_SUGGESTIONS = 3
_MOST_FLAKY_TASKS = 20
_MOST_TRIALS_READ = 500


def print_summary(console: Console, run: Run, result: Result, *, every_flaky_task: bool = False) -> None:
    """Finding where trials part means reading them, so by default it is done for the first few flaky tasks."""
    print_scores(console, result)
    _print_usage(console, run)
    _print_divergences(console, run, result, every_flaky_task)
    failing = next(iter(worst_first(task for task in result.tasks if task.first_failed is not None)), None)
    step = ""
    if failing and failing.first_failed is not None:
        console.print()
        print_trial(console, run.trial(failing.id, failing.first_failed), run.task(failing.id).prompt, brief=True)
        command = repro_command(run, run_argument(run), failing.id, failing.first_failed)
        step = f"{'Read' if result.mode == 'live' else 'Replay'} the failure: {command}"
    print_unresolved(console, run, result)
    print_gate(console, result, step)


def print_gate(console: Console, result: Result, step: str = "") -> None:
    if result.comparison:
        console.print()
        print_comparison(console, result.comparison)
    console.print()
    verdict = safe(f"Gate {result.gate}", f"bold {STYLES[result.gate]}") + safe(f": {result.gate_reason}.")
    gap = " " if len(verdict) + len(step) < line_width(console) else "\n"
    console.print(verdict + safe(step and gap + step))


def print_tasks(console: Console, tasks: Sequence[TaskResult], k: int) -> None:
    rows = [("task", "kind", "passed", f"pass@{k}", f"pass^{k}")]
    rows += [(one_line(t.id), t.kind, f"{t.passed}/{t.n}", span(t.pass_at_k), span(t.pass_hat_k)) for t in tasks]
    header, *body = map("  ".join, table(rows, right=(2, 3, 4)))
    shape_width = max(len(task.shape) for task in tasks)
    lines: list[Line] = [[(header, "bold")]]
    for task, row in zip(tasks, body, strict=True):
        notes = [f"{one_line(task.reason, 100)} ({task.reason_count})"] * bool(task.reason)
        notes += [f"{task.unresolved} unresolved"] * bool(task.unresolved and task.failed)
        note = "; ".join(notes)
        fits = len(header) + shape_width + len(note) + 4 <= line_width(console)
        gap = " " * (shape_width - len(task.shape) + 2) if fits else "\n    "
        lines.append([(f"{row}  ", ""), (task.shape, STYLES[task.shape]), (note and gap + note, "")])
    print_lines(console, lines)


def print_scores(console: Console, result: Result) -> None:
    k = result.k
    print_tasks(console, result.tasks, k)
    console.print()
    metrics = {"pass rate": result.pass_rate, f"pass@{k}": result.pass_at_k, f"pass^{k}": result.pass_hat_k}
    totals = "   ".join(f"{name} {span(metric, 3)}" for name, metric in metrics.items())
    console.print(f"{totals}  (95%: {between(result.pass_hat_k_interval)})", style="bold")
    if (last := len(result.curve)) > 1:
        points = [point for point in result.curve if last <= 8 or point.k in (1, 2, 4, 8, 16, 32, 64, k, last)]
        entries = [f"pass^{point.k} {span(point.pass_hat_k, 3)}" for point in points]
        fitting = max(1, line_width(console) // (max(map(len, entries)) + 2))
        for first in range(0, len(entries), fitting):
            console.print("  ".join(entries[first : first + fitting]), style="dim")
    if len(result.kinds) > 1:
        rows = [scores_row(kind, each.tasks, each) for kind, each in result.kinds.items()]
        console.print()
        console.print(columns([scores_header(k), *rows], "<>>>><"))


def print_unresolved(console: Console, run: Run, result: Result) -> None:
    if not result.unresolved:
        return
    trials = [each for each in run.summaries() if each.verdict == "unresolved"]
    causes = Counter[str](each.cause for each in trials) + Counter({"not run": result.unresolved - len(trials)})
    listed = ", ".join(f"{amount} {cause}" for cause, amount in causes.most_common())
    console.print(f"\n{count(result.unresolved, 'trial')} of {result.n:,} unresolved: {listed}.", style="bold")
    first = run.trial(trials[0].task, trials[0].index) if trials else None
    if first:
        console.print(safe(f"\n{first.task}, trial {first.index}: {first.detail or first.reason}\n"))
    if first and first.recordable and result.mode != "live":
        console.print("The real tool was not called. To record it and finish this trial:")
    else:
        console.print("Once that is put right, finish the run with:" if first else "To finish the run:")
    console.print(safe(f"  {resume_command(run, run_argument(run), result)}"))
    if advice := Counter(each.advice for each in trials if each.advice).most_common(_MOST_SUGGESTIONS):
        console.print("\nEdits that would help, if they are true of your tools:")
        console.print(safe("\n".join(f"  {count(amount, 'trial')}: {edit}" for edit, amount in advice)))


def _print_divergences(console: Console, run: Run, result: Result, every: bool) -> None:
    flaky = worst_first(task for task in result.tasks if task.shape == "flaky")
    affordable = bisect(list(accumulate(task.n for task in flaky)), _MOST_TRIALS_READ)
    most = len(flaky) if every else min(max(affordable, 1), _MOST_FLAKY_TASKS)
    rows = [
        ("" if at else one_line(task.id, 40), sentence)
        for task in flaky[:most]
        for at, sentence in enumerate(divergence(run.trials(task.id), live=result.mode == "live"))
    ]
    if rows:
        console.print("\nWhere failures part from passes:", style="bold")
        print_lines(console, ([(f"  {name}  {sentence.rstrip()}", "")] for name, sentence in table(rows)))
    if len(flaky) > most:
        command = shlex.join(["sandbox", "show", run_argument(run)])
        console.print(safe(f"  and {count(len(flaky) - most, 'more flaky task')}: {command}"))


def _print_usage(console: Console, run: Run) -> None:
    trials = [each for each in run.summaries() if each.input_tokens or each.output_tokens]
    if trials:
        models = one_line(", ".join(sorted({each.model for each in trials if each.model})) or "model")
        taken, given = sum(each.input_tokens for each in trials), sum(each.output_tokens for each in trials)
        console.print(f"{models}: {taken / len(trials):,.0f} tokens in and {given / len(trials):,.0f} out per trial")
