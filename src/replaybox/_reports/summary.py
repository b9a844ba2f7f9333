"""Print a run's summary: each task, the totals, what went wrong, and the next step."""

import shlex
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from rich.console import Console

from replaybox._files import shown
from replaybox._reports.commands import repro_command, resume_command, run_argument
from replaybox._reports.numbers import between, count, on_simulators, scores_header, scores_row, span
from replaybox._reports.terminal import STYLES, Line, line_width, one_line, print_lines, print_table, say, table
from replaybox._reports.usage import usage_columns, usage_sentence
from replaybox._runs.store import Run
from replaybox._scores.result import Result, TaskResult
lazy from replaybox._reports.comparison import print_comparison
lazy from replaybox._reports.coverage import ways_to_decide
lazy from replaybox._reports.divergence import divergence
lazy from replaybox._reports.ordering import failures_by_blame, worst_first
lazy from replaybox._reports.recording import print_unseen_model
lazy from replaybox._reports.transcript import print_trial
lazy from replaybox._reports.variants import (
    print_variant_title,
    print_variants,
    strikes,
    variant_title,
    with_scores,
    worst_part,
)

_MOST_SUGGESTIONS = 3
_MOST_FLAKY_TASKS = 20
_MOST_TRIALS_READ = 500


def print_summary(
    console: Console, run: Run, result: Result, *, every_flaky_task: bool = False, scores_file: Path | None = None
) -> None:
    """Finding where trials part means reading them, so by default it is done for the first few flaky tasks."""
    whole, overall = run, result
    run, result = worst_part(whole, overall)
    print_variant_title(console, run, "The worst variant" if overall.variants else "Variant")
    print_scores(console, result)
    _print_usage(console, run)
    _print_divergences(console, run, result, every_flaky_task)
    step = ""
    if failures := failures_by_blame(result, run.info.min_pass_k):
        task, index = failures[0]
        say(console)
        print_trial(console, run.trial(task, index), run.task(task).prompt, brief=True)
        command = repro_command(run, run_argument(run), task, index)
        failure = "a failure that did not gate" if result.gate == "passed" else "the failure"
        step = f"{'Read' if result.mode == 'live' else 'Replay'} {failure}: {command}"
    print_unresolved(console, whole, overall, scores_file)
    say(console)
    if overall.variants:
        print_variants(console, overall)
        say(console)
    print_gate(console, overall, step)


def print_gate(console: Console, result: Result, step: str = "") -> None:
    for each in result.variants or [result]:
        if each.comparison:
            print_comparison(console, each.comparison, variant_title(each) if result.variants else "")
            say(console)
    verdict, reason = f"Gate {result.gate}", f": {result.gate_reason}."
    gap = " " if len(verdict + reason + step) < line_width(console) else "\n"
    print_lines(console, [[(verdict, f"bold {STYLES[result.gate]}"), (reason + (step and gap + step), "")]])


def print_tasks(console: Console, tasks: Sequence[TaskResult], k: int) -> None:
    rows = [("task", "kind", "passed", f"pass@{k}", f"pass^{k}")]
    rows += [(one_line(t.id), t.kind, f"{t.passed}/{t.n}", span(t.pass_at_k), span(t.pass_hat_k)) for t in tasks]
    whole = [(*row, *spent) for row, spent in zip(rows, usage_columns(tasks), strict=True)]
    header, *body = map("  ".join, table(whole, right=range(2, len(whole[0]))))
    shape_width = max(len(task.shape) for task in tasks)
    room = min(max(line_width(console) - 12, 40), 100)
    lines: list[Line] = [[(header, "bold")]]
    for task, row in zip(tasks, body, strict=True):
        notes = [f"{one_line(task.reason, room)} ({task.reason_count})"] * bool(task.reason)
        notes += [f"{task.unresolved} unresolved"] * bool(task.unresolved and task.failed)
        note = "; ".join(notes)
        fits = len(header) + shape_width + len(note) + 4 <= line_width(console)
        gap = " " * (shape_width - len(task.shape) + 2) if fits else "\n    "
        lines.append([(f"{row}  ", ""), (task.shape, STYLES[task.shape]), (note and gap + note, "")])
    print_lines(console, lines)


def print_scores(console: Console, result: Result) -> None:
    if result.variants:
        print_variants(console, result)
        return
    k = result.k
    print_tasks(console, result.tasks, k)
    say(console)
    metrics = {"pass rate": result.pass_rate, f"pass@{k}": result.pass_at_k, f"pass^{k}": result.pass_hat_k}
    totals = "   ".join(f"{name} {span(metric, 3)}" for name, metric in metrics.items())
    interval = f"  (95%: {between(result.pass_hat_k_interval)})"
    gap = "" if len(totals + interval) <= line_width(console) else "\n"
    say(console, totals + gap + interval, "bold")
    if (last := len(result.curve)) > 1:
        points = [point for point in result.curve if last <= 8 or point.k in (1, 2, 4, 8, 16, 32, 64, k, last)]
        entries = [f"pass^{point.k} {span(point.pass_hat_k, 3)}" for point in points]
        fitting = max(1, line_width(console) // (max(map(len, entries)) + 2))
        for first in range(0, len(entries), fitting):
            say(console, "  ".join(entries[first : first + fitting]), "dim")
    if spent := usage_sentence(result.usage):
        say(console, one_line(spent))
    if sentence := strikes(result):
        say(console, sentence)
    if result.simulated:
        can_confirm = result.run and result.simulated > result.simulated_unchecked
        step = f" To check them on the backend: {shlex.join(['sandbox', 'confirm', shown(Path(result.run or ''))])}"
        say(console, f"{on_simulators(result)}.{step if can_confirm else ''}")
    if len(result.kinds) > 1:
        rows = [scores_row(kind, each.tasks, each) for kind, each in result.kinds.items()]
        say(console)
        print_table(console, [scores_header(k), *rows], "<>>>><")


def print_unresolved(console: Console, run: Run, result: Result, scores_file: Path | None = None) -> None:
    parts = with_scores(run, result)
    unresolved, n = sum(each.unresolved for _, each in parts), sum(each.n for _, each in parts)
    if not unresolved:
        return
    trials = [each for each in run.summaries() if each.verdict == "unresolved"]
    causes = Counter[str](each.cause for each in trials) + Counter({"not run": unresolved - len(trials)})
    listed = ", ".join(f"{amount} {cause}" for cause, amount in causes.most_common())
    say(console, f"\n{count(unresolved, 'trial')} of {n:,} unresolved: {listed}.", "bold")
    part = run.parts[trials[0].variant - 1] if trials and result.variants else run
    first = part.trial(trials[0].task, trials[0].index) if trials else None
    if first:
        variant = "" if part is run else f", with {part.info.variant_name}"
        say(console, f"\n{first.task}, trial {first.index}{variant}: {first.detail or first.reason}\n")
    if advice := Counter(each.advice for each in trials if each.advice).most_common(_MOST_SUGGESTIONS):
        # Before the command: what is recorded without these edits may conflict once they are made.
        say(console, "Edits that would help, if they are true of your tools:")
        say(console, "".join(f"  {count(amount, 'trial')}: {edit}\n" for edit, amount in advice))
    if ways := ways_to_decide(trials):
        say(console, "\n".join(ways))
    if first and first.recordable and result.mode != "live":
        say(console, "The real tool was not called. To record it and finish this trial:")
    else:
        say(console, "Once that is put right, finish the run with:" if first else "To finish the run:")
    say(console, f"  {resume_command(run, run_argument(run), result, scores_file=scores_file)}")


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
        say(console, "\nWhere failures part from passes:", "bold")
        print_lines(console, ([(f"  {name}  {sentence.rstrip()}", "")] for name, sentence in table(rows)))
    if len(flaky) > most:
        command = shlex.join(["sandbox", "show", run_argument(run)])
        say(console, f"  and {count(len(flaky) - most, 'more flaky task')}: {command}")


def _print_usage(console: Console, run: Run) -> None:
    print_unseen_model(console, run)
    trials = [each for each in run.summaries() if each.input_tokens or each.output_tokens]
    if trials:
        models = one_line(", ".join(sorted({each.model for each in trials if each.model})) or "model")
        taken, given = sum(each.input_tokens for each in trials), sum(each.output_tokens for each in trials)
        say(console, f"{models}: {taken / len(trials):,.0f} tokens in and {given / len(trials):,.0f} out per trial")
