"""Find the scores that stored runs ended with, and print a list of runs, one run or one of its tasks."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console

from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._reports.commands import repro_command, run_argument
from replaybox._reports.divergence import divergence
from replaybox._reports.numbers import count, span
from replaybox._reports.summary import print_gate, print_scores, print_summary, print_tasks
from replaybox._reports.terminal import STYLES, Line, line_width, one_line, print_lines, say, table
from replaybox._reports.transcript import print_trial
from replaybox._runs.folders import find_parts
from replaybox._runs.store import INFO, RESULT, TRIALS, Run
from replaybox._scores.result import WORST_FIRST, Result

_HEADER = ("started", "suite", "mode", "passed", "pass^k", "k", "gate", "run", "label")


def find_scores(argument: str) -> tuple[Run | None, Result]:
    """A RUN's scores, and its trials unless it is a --json file that has outlived them."""
    run, result = find_parts(argument)
    if result is None:
        assert run
        result = stored_result(run)
    return run, result


def stored_result(run: Run) -> Result:
    """What `sandbox eval` printed, so that a verdict against a baseline stands. Scored again if the run has changed."""
    if run.whole is not run and run.info.variant:
        return stored_result(run.whole).variants[run.info.variant - 1]
    inputs = [run.folder / INFO, *(part.folder / TRIALS for part in run.parts)]
    try:
        saved = Result.model_validate_json((run.folder / RESULT).read_bytes())
        written, *changed = (path.stat().st_mtime_ns for path in (run.folder / RESULT, *inputs))
    except OSError, ValidationError:
        return run.score()
    saved = saved.model_copy(update={"run": str(run.folder)})
    if written > max(changed):
        return saved
    # Copying a folder shuffles the times of its files, so here the counts decide.
    scored = run.score()
    before, now = ([(each.tasks, each.k) for each in result.variants or [result]] for result in (saved, scored))
    return saved if any(each.comparison for each in (saved, *saved.variants)) and before == now else scored


def print_runs(console: Console, folders: Sequence[Path]) -> None:
    rows: list[Sequence[str]] = [_HEADER]
    problems: list[Line] = []
    for folder in folders:
        try:
            rows.append(_row(Run.open(folder)))
        except SandboxError as error:  # One damaged run should not hide the others.
            problems.append([(f"Left out: {error}", "")])
    cells = table(rows, right=(3, 4, 5))
    fits = max(len("  ".join(row).rstrip()) for row in cells) <= line_width(console)
    lines: list[Line] = []
    for *scores, padded, name, label in cells:
        gate, base = padded.rstrip(), "" if lines else "bold"
        gap = padded.removeprefix(gate) if fits else "\n"
        rest = f"{gap}  {name}  {label}".rstrip()
        lines.append([("  ".join([*scores, ""]), base), (gate, STYLES.get(gate, base)), (rest, base)])
    print_lines(console, lines + problems)


def _row(run: Run) -> Sequence[str]:
    result = stored_result(run)
    return (
        f"{run.info.started.astimezone():%Y-%m-%d %H:%M}",
        one_line(result.suite),
        result.mode,
        f"{result.passed}/{result.n}",
        span(result.pass_hat_k, 3),
        str(result.k),
        result.gate,
        shown(run.folder),
        one_line(f"(the worst of {len(result.variants)} variants) " * bool(result.variants) + (result.label or ""), 60),
    )


def print_run(console: Console, run: Run | None, result: Result) -> None:
    if run:
        print_summary(console, run, result, every_flaky_task=True)
    else:
        print_scores(console, result)
        say(console)
        print_gate(console, result)


def print_task(console: Console, run: Run, id: str, *, brief: bool) -> None:
    """The task's score, each trial's verdict, and where the failures part from the passes."""
    result, planned = stored_result(run), run.task(id)
    print_tasks(console, [task for task in result.tasks if task.id == id], result.k)
    trials = {trial.index: trial for trial in run.trials(id)}
    room = min(max(line_width(console) - 36, 40), 120)
    rows = [
        (str(index), trial.verdict, count(len(trial.calls), "call"), one_line(trial.reason, room))
        if (trial := trials.get(index))
        else (str(index), "unresolved", "", "not run")
        for index in range(planned.trials)
    ]
    lines: list[Line] = [[]]
    lines += [
        [(f"  trial {index}  ", ""), (verdict, STYLES[verdict.rstrip()]), (f"  {calls}  {reason}".rstrip(), "")]
        for index, verdict, calls, reason in table(rows, right=(0, 2))
    ]
    if sentences := divergence(trials.values(), live=result.mode == "live"):
        lines += [[("\nWhere failures part from passes:", "bold")], *([(f"  {each}", "")] for each in sentences)]
    print_lines(console, lines)
    firsts = {trial.verdict: trial for trial in reversed(trials.values())}
    examples = [firsts[verdict] for verdict in WORST_FIRST if verdict in firsts]
    for trial in examples:
        say(console)
        print_trial(console, trial, planned.prompt, brief=brief)
    if examples:
        say(console, f"\nNext: {repro_command(run, run_argument(run), id, examples[0].index)}")
