"""Print one task of a run: its score, each trial's verdict, and where the failures part from the passes."""

from rich.console import Console

from replaybox._reports.commands import repro_command, run_argument
from replaybox._reports.divergence import divergence
from replaybox._reports.numbers import count
from replaybox._reports.summary import print_tasks
from replaybox._reports.terminal import STYLES, Line, line_width, one_line, print_lines, say, table
from replaybox._reports.transcript import print_trial
from replaybox._runs.store import Run
from replaybox._scores.result import Result


def print_task(console: Console, run: Run, result: Result, id: str, *, brief: bool) -> None:
    planned = run.task(id)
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
    examples = [firsts[verdict] for verdict in ("failed", "unresolved", "passed") if verdict in firsts]
    for trial in examples:
        say(console)
        print_trial(console, trial, planned.prompt, brief=brief)
    if examples:
        say(console, f"\nNext: {repro_command(run, run_argument(run), id, examples[0].index)}")
