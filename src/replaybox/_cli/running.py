"""Run a suite for `sandbox eval` and `sandbox record`, with a progress bar and a way to go on after Ctrl-C."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replaybox._running.evaluation import Evaluation
    from replaybox._runs.records import Verdict
    from replaybox._scores.result import Result


def evaluate(suite: str, given: dict[str, Any]) -> tuple[Evaluation, Result]:
    from replaybox._running.evaluation import Evaluation
    from replaybox._running.loading import load_suite
    from replaybox._running.run_options import parse_run_options

    gc.freeze()  # Walking our own imports again, in each full collection and at exit, takes a tenth of a short run.
    # Before the suite is imported: it may change the working folder.
    parsed = parse_run_options({name: v.absolute() if isinstance(v, Path) else v for name, v in given.items()})
    evaluation = Evaluation(load_suite(suite), parsed)
    due = sum(map(len, evaluation.due.values()))
    try:
        with _progress(due) as advance:
            return evaluation, evaluation.run(advance)
    except KeyboardInterrupt:
        _print_partial(evaluation)
        raise


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Verdict], None]]:
    from replaybox._reports.terminal import make_console

    console = make_console(stderr=True)
    if not console.is_terminal:
        yield lambda verdict: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    verdicts: Counter[str] = Counter()
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=console, transient=True, redirect_stdout=make_console().is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(verdict: Verdict) -> None:
            verdicts[verdict] += 1
            bar.update(task, advance=1, description=", ".join(f"{n} {name}" for name, n in sorted(verdicts.items())))

        yield advance


def _print_partial(evaluation: Evaluation) -> None:
    from replaybox._reports.commands import resume_command, run_argument
    from replaybox._reports.summary import print_scores
    from replaybox._reports.terminal import make_console, say

    if run := evaluation.stored:
        console, result = make_console(), run.score(evaluation.baseline)
        print_scores(console, result)
        command = resume_command(run, run_argument(run), result, record=evaluation.mode == "record")
        say(console, f"\nInterrupted. Finished trials are stored; to run the rest:\n  {command}")
