"""The command that checks a stored run against the backend: confirm."""

import click
from click.exceptions import Exit

from replaybox._cli.options import positive
lazy from replaybox._integrations.llm.keys import dummy_keys, providers_of_trial
lazy from replaybox._reports.terminal import make_console
lazy from replaybox._running.loading import suite_of
lazy from replaybox._runs.folders import find_run


@click.command()
@click.argument("run")
@click.option("--task", "tasks", multiple=True, metavar="ID", help="Only this task; * is a wildcard. Repeatable.")
@click.option("--sample", type=positive, metavar="N", help="Only N of the decided trials, chosen at random.")
@click.option("--suite", metavar="SUITE", help="Where the suite is now, if it has moved.")
def confirm_command(run: str, tasks: tuple[str, ...], sample: int | None, suite: str | None) -> None:
    """Play the trials of RUN again on the live backend, and compare every answer, the final state and the verdict.

    The model is played back, so it costs no tokens. A trial that differs becomes unresolved. With no `setup`, no write
    is sent. The exit code is 0 if all agree, 1 for a difference, and 3 if something went unchecked.
    """
    # Not lazy: once the suite's folder is on `sys.path`, a file in it could hide a module that these need.
    from replaybox._reports.confirm import print_confirmation
    from replaybox._reports.variants import print_variant_title
    from replaybox._upkeep.confirm import confirm

    stored, console = find_run(run), make_console()
    with dummy_keys(
        {name for trial in stored.trials() if trial.exchanges for name in providers_of_trial(trial.exchanges)}
    ):
        loaded, codes = suite_of(stored, suite), set()
        for part in stored.parts:
            found = confirm(part, loaded, tasks, sample)
            print_variant_title(console, part)
            print_confirmation(console, part, found)
            codes.add(found.exit_code)
    raise Exit(1 if 1 in codes else max(codes))
