"""`sandbox regrade`."""

from pathlib import Path
from typing import Any

import click

from replaybox._cli.options import COUNT, gate_options, new_run_options
from replaybox._cli.outputs import output_options, take_outputs, writing


@click.command()
@click.argument("run")
@click.option("--times", type=COUNT, default=1, metavar="N", help="Grade each trial N times; exit 1 if a grader flips.")
@click.option("--suite", metavar="SUITE", help="Where the suite is now, if it has moved.")
@click.option("-k", type=COUNT, metavar="K", help="The k of pass^k and pass@k. Default: the run's.")
@click.option("-j", "--jobs", type=COUNT, metavar="N", default=8, help="Trials at once. Default: 8.")
@gate_options
@new_run_options
@output_options
def command(run: str, times: int, suite: str | None, baseline: str | None, out: Path | None, **given: Any) -> None:
    """Grade the stored outcomes of RUN with today's graders, as a new run. The agent does not run.

    The exit code is the gate's. With --times it is 1 if a grader disagrees with itself, 3 if one gave no verdict,
    and otherwise 0.
    """
    from replaybox._regrading.regrade import regrade
    from replaybox._reports.commands import run_argument
    from replaybox._reports.regrade import print_changes, print_consistency
    from replaybox._reports.summary import print_summary
    from replaybox._reports.terminal import make_console, say
    from replaybox._running.loading import suite_of
    from replaybox._runs.folders import find_result, find_run
    from replaybox._scores.result import EXIT_CODES

    if times > 1 and (baseline or given["min_pass_k"] is not None):
        raise click.UsageError("--times judges the graders, not the agent. Leave out --baseline and --min-pass-k.")
    outputs, old = take_outputs(given), find_run(run)
    # Before the suite is imported: it may change the working folder.
    given |= {"baseline": find_result(baseline) if baseline else None, "out": out and out.absolute()}
    new = regrade(old, suite_of(old, suite), times=times, **given)
    console = make_console()
    with writing(outputs, new.run, new.result):
        print_changes(console, new.changed, new.redacted)
        say(console)
        if times > 1:
            print_consistency(console, new.consistency, new.result.k, run_argument(new.run))
        else:
            print_summary(console, new.run, new.result)
    raise click.exceptions.Exit(EXIT_CODES[new.consistency.gate] if times > 1 else new.result.exit_code)
