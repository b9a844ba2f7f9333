"""Run a suite for `sandbox eval` and `sandbox record`, with a progress bar and a way to go on after Ctrl-C.

These imports are not lazy: they must be done before the suite's folder joins `sys.path`, where it could hide a module.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from replaybox._reports.commands import resume_command, run_argument
from replaybox._reports.summary import print_scores
from replaybox._reports.terminal import make_console, say
from replaybox._running.evaluation import Evaluation
from replaybox._running.loading import load_suite
from replaybox._running.run_options import parse_run_options
from replaybox._runs.records import Verdict
from replaybox._scores.result import Result

_YOUNG_OBJECTS = 10_000
"""A finished trial is a cycle. Freeing it while it is still in the processor's cache saves a sixth of a run."""


def evaluate(suite: str, given: dict[str, Any]) -> tuple[Evaluation, Result]:
    gc.freeze()  # The collector would spend a tenth of a short run walking our own imports again and again.
    # Paths are settled first, because importing the suite may change the working folder.
    absolute = {name: value.absolute() for name, value in given.items() if isinstance(value, Path)}
    parsed = parse_run_options(given | absolute)
    evaluation = Evaluation(load_suite(suite), parsed)
    gc.set_threshold(_YOUNG_OBJECTS, 10, 10)
    try:
        with _progress(sum(map(len, evaluation.due.values()))) as advance:
            return evaluation, evaluation.run(advance)
    except KeyboardInterrupt:
        _print_partial(evaluation)
        raise


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Verdict], None]]:
    console = make_console(stderr=True)
    if not console.is_terminal:
        yield lambda verdict: None
        return
    verdicts: Counter[str] = Counter()
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=console, transient=True, redirect_stdout=make_console().is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(verdict: Verdict) -> None:
            verdicts[verdict] += 1
            bar.update(task, advance=1, description=", ".join(f"{n} {name}" for name, n in sorted(verdicts.items())))

        yield advance


def _print_partial(evaluation: Evaluation) -> None:
    if run := evaluation.stored:
        console, result = make_console(), run.score(evaluation.baseline)
        print_scores(console, result)
        command = resume_command(run, run_argument(run), result, mode=evaluation.mode)
        say(console, f"\nInterrupted. Finished trials are stored; to run the rest:\n  {command}")
