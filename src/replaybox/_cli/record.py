"""`sandbox record`."""

from typing import Any

import click

from replaybox._cli.options import COUNT, run_options
from replaybox._cli.outputs import output_options, take_outputs, writing
from replaybox._cli.running import evaluate


@click.command()
@click.argument("suite")
@click.option("-n", "--trials", type=COUNT, metavar="N", help="Trials of each task. Default: 1.")
@run_options
@output_options
def command(suite: str, **given: Any) -> None:
    """Run SUITE against the live backend, and add the calls that its cassettes lack.

    Grades are ignored: the exit code is 0, or 3 if a trial could not be recorded.
    """
    from replaybox._reports.recording import print_kept_cassettes, print_recording
    from replaybox._reports.summary import print_unresolved
    from replaybox._reports.terminal import make_console
    from replaybox._running.evaluation import NOT_RECORDED

    outputs = take_outputs(given)
    trials = given["trials"] or (None if given["resume"] else 1)
    evaluation, result = evaluate(suite, {**given, "mode": "record", "trials": trials, "same_trials": True})
    run, console = evaluation.stored, make_console()
    assert run
    with writing(outputs, run, result):
        print_unresolved(console, run, result)
        print_recording(console, run, evaluation.folder)
        print_kept_cassettes(console, evaluation.kept_cassettes)
    if evaluation.kept_cassettes or any(each.cause in NOT_RECORDED or each.stopped_by for each in run.summaries()):
        raise click.exceptions.Exit(3)
