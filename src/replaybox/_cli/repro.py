"""`sandbox repro`."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from replaybox._running.repro import Reproduction


@click.command()
@click.argument("run")
@click.argument("task")
@click.argument("index", type=int)
@click.option("--pdb", "debug", is_flag=True, help="Stop in the debugger at the failure.")
@click.option("--suite", metavar="SUITE", help="Where the suite is now, if it has moved.")
def command(run: str, task: str, index: int, debug: bool, suite: str | None) -> None:
    """Run trial INDEX of TASK again with the model's stored answers: offline, and with no key.

    The exit code is the trial's: 0 passed, 1 failed, 3 unresolved.
    """
    from replaybox._integrations.llm.keys import dummy_keys, providers_of_trial
    from replaybox._reports.terminal import make_console, say
    from replaybox._reports.transcript import print_trial
    from replaybox._running.loading import suite_of
    from replaybox._running.repro import reproduce
    from replaybox._runs.folders import find_run
    from replaybox._scores.result import EXIT_CODES

    stored = find_run(run)
    with dummy_keys(providers_of_trial(stored.trial(task, index).exchanges)):
        again = reproduce(stored, suite_of(stored, suite), task, index)
    console = make_console()
    print_trial(console, again.record, stored.task(task).prompt)
    if again.difference:
        say(console, f"\nThis differs from the stored trial: {again.difference}")
    else:
        say(console, "\nReproduced: the same calls and the same verdict as the stored trial.")
    if debug:
        _debug(again)
    raise click.exceptions.Exit(EXIT_CODES[again.record.verdict])


def _debug(again: Reproduction) -> None:
    import pdb

    from replaybox._isolation.callers import Unintercepted, caller
    from replaybox._running.grading import grader_names

    attempt = again.attempt
    caller.set(Unintercepted(grading=True))  # A tool called at the prompt must not run live.
    if attempt.error is not None:
        pdb.post_mortem(attempt.error.__traceback__)
    elif attempt.outcome is not None:
        graders = attempt.outcome.task.graders
        unhappy = {grade.grader for grade in again.record.grades if not grade.passed}
        for name, grader in zip(grader_names(graders), graders, strict=True):
            if name in unhappy:
                try:
                    pdb.runcall(grader, attempt.outcome)
                except Exception as error:
                    click.echo(f"{name} raised {type(error).__name__}")
                return
