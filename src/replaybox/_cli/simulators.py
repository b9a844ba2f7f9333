"""The command that checks simulators against the recordings: check."""

from pathlib import Path

import click

from replaybox._cli.options import cassettes_option
lazy from replaybox._integrations.hooks import opened
lazy from replaybox._reports.terminal import make_console
lazy from replaybox._running.loading import load_suite
lazy from replaybox._running.task_contexts import TaskContexts
lazy from replaybox._trial.simulation.checks import refuse


@click.command()
@click.argument("suite")
@cassettes_option
def check_command(suite: str, cassettes: Path | None) -> None:
    """Run each simulator of SUITE on every recorded call of its tool, with no model and no backend.

    It lists each tool with its number of checks. The exit code is 0, or 2 if a simulator differs from a recording.
    """
    # Not lazy: once the suite's folder is on `sys.path`, a file in it could hide a module that this needs.
    from replaybox._reports.checks import print_checks

    folder = cassettes and cassettes.absolute()  # Importing the suite may change the working folder.
    console, loaded = make_console(), load_suite(suite)
    contexts = TaskContexts(loaded, loaded.settings, "replay", loaded.cassette_folder(folder), {})
    with opened(loaded.settings):
        checks = contexts.check_simulators()
    print_checks(console, checks, contexts.checks.recorded_calls)
    refuse(checks)
