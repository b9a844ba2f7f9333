"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from replaybox._cli.group import UserPath

FILE = UserPath(dir_okay=False, readable=False, path_type=Path)
FOLDER = UserPath(file_okay=False, path_type=Path)


def positive(value: Any) -> int:
    """The type of a count. Using IntRange directly would end each option's help with "[x>=1]"."""
    return click.IntRange(min=1).convert(value, None, None)


def _gather_params(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, list[str]]:
    params: dict[str, list[str]] = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not equals:
            raise click.BadParameter(f"write it as NAME=VALUE, such as model=a, not {each!r}.")
        params.setdefault(name, []).append(value)
    return params


def options[F: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several decorators as one."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


cassettes_option = click.option("--cassettes", type=FOLDER, metavar="DIR", help="Use this folder of cassettes.")
suite_option = click.option("--suite", metavar="SUITE", help="Where the suite is now, if it has moved.")
task_option = click.option(
    "--task", "tasks", multiple=True, metavar="ID", help="Only this task; * is a wildcard. Repeatable."
)
selection_options = options(
    task_option,
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only tasks with this tag. Repeatable."),
    click.option(
        "--kind",
        "kinds",
        multiple=True,
        type=click.Choice(["critical", "regression", "capability"]),
        metavar="KIND",
        help="Only critical, regression or capability tasks. Repeatable.",
    ),
)
new_run_options = options(
    click.option("--label", help="A note to tell the run from others."),
    click.option("--out", type=FOLDER, metavar="DIR", help="The run's folder. Default: under .sandbox/runs/."),
)
gate_options = options(
    click.option("--min-pass-k", type=float, metavar="X", help="Gate on pass^k of at least X, not on every trial."),
    click.option("--baseline", metavar="RUN", help="Gate on no drop from this run, not on every trial."),
)
run_options = options(
    click.option("-k", type=positive, metavar="K", help="The k of pass^k and pass@k. Default: the smallest n."),
    click.option("-j", "--jobs", type=positive, metavar="N", help="Trials at once. Default: 8, or one a worker."),
    click.option("--workers", type=positive, metavar="N", help="Run trials in N processes, one at a time in each."),
    click.option("--dask", metavar="ADDRESS", help="Run trials on this Dask scheduler. Not when recording."),
    click.option("--shard", metavar="I/N", help="Only share I of N of the tasks. Join them with `sandbox merge`."),
    selection_options,
    click.option(
        "--param",
        "params",
        multiple=True,
        callback=_gather_params,
        metavar="NAME=VALUE",
        help="Set a parameter. Repeatable: every combination is run.",
    ),
    click.option(
        "--fault",
        "faults",
        multiple=True,
        metavar="NAME[:TOOL]",
        help="Also run under timeout, rate-limit, lost-reply or a fault of the suite's. Repeatable.",
    ),
    cassettes_option,
    new_run_options,
    click.option("--fresh", is_flag=True, help="When recording: start from empty cassettes."),
    click.option("--resume", metavar="RUN", help="Finish this run. With -n, also add trials up to N."),
    click.option("--max-cost", type=float, metavar="USD", help="Start no trial once models have cost this much."),
    click.option("--requests-per-minute", type=float, metavar="N", help="A limit on model requests, over all trials."),
)
