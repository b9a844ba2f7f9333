"""What `sandbox eval` and `sandbox record` share: their options, the progress bar and Ctrl-C."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from replaybox._evaluation.evaluation import Evaluation
    from replaybox._evaluation.records import Verdict
    from replaybox._evaluation.scores.result import Result

F = TypeVar("F", bound=Callable[..., Any])

FOLDER = click.Path(file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
INTERRUPTED = 130


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


cassettes_option = click.option("--cassettes", type=FOLDER, metavar="DIR", help="Instead of the suite's `cassettes`.")
selection_options = options(
    click.option("--task", "tasks", multiple=True, metavar="ID", help="Only this task; * is a wildcard. Repeatable."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only tasks with this tag. Repeatable."),
    click.option(
        "--kind",
        "kinds",
        multiple=True,
        type=click.Choice(["critical", "regression", "capability"]),
        help="Only tasks of this kind. Repeatable.",
    ),
)
run_options = options(
    click.option("-k", type=COUNT, metavar="K", help="The k of pass^k and pass@k. Default: the smallest n."),
    click.option("-j", "--jobs", type=COUNT, metavar="N", help="Trials at once. Default: 8, or one a worker."),
    click.option("--workers", type=COUNT, metavar="N", help="Run trials in N processes, one at a time in each."),
    click.option("--dask", metavar="ADDRESS", help="Run trials on the Dask cluster with this scheduler."),
    click.option("--shard", metavar="I/N", help="Only share I of N of the tasks. Join them with `sandbox merge`."),
    selection_options,
    click.option("--label", help="A note to tell this run from others."),
    cassettes_option,
    click.option("--out", type=FOLDER, metavar="DIR", help="The run's folder. Default: under .sandbox/runs/."),
    click.option("--fresh", is_flag=True, help="Record into empty cassettes, which replace the old on success."),
    click.option("--resume", metavar="RUN", help="Finish this run: unfinished and unresolved trials only."),
    click.option("--requests-per-minute", type=float, metavar="N", help="A limit on model requests, over all trials."),
)


def evaluate(suite: str, given: dict[str, Any]) -> tuple[Evaluation, Result]:
    from replaybox._evaluation.evaluation import Evaluation
    from replaybox._evaluation.loading import load_suite
    from replaybox._evaluation.run_options import parse_run_options

    # Before the suite is imported: it may change the working folder.
    parsed = parse_run_options({name: v.absolute() if isinstance(v, Path) else v for name, v in given.items()})
    evaluation = Evaluation(load_suite(suite), parsed)
    try:
        with _progress(sum(map(len, evaluation.due.values()))) as advance:
            return evaluation, evaluation.run(advance)
    except KeyboardInterrupt:
        _print_partial(evaluation)
        raise click.exceptions.Exit(INTERRUPTED) from None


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
    from replaybox._reports.commands import resume_command
    from replaybox._reports.summary import print_scores
    from replaybox._reports.terminal import make_console, safe

    if run := evaluation.stored:
        console = make_console()
        print_scores(console, run.score())
        command = resume_command(run, record=evaluation.mode == "record")
        console.print(safe(f"\nInterrupted. Finished trials are stored; to run the rest:\n  {command}"))
