"""`sandbox runs`."""

import click

_MOST_RUNS = 30


@click.command()
@click.option("--all", "everything", is_flag=True, help=f"Every run, not only the latest {_MOST_RUNS}.")
def command(everything: bool) -> None:
    """List this project's runs with their labels and scores. The first is `last`."""
    from replaybox._reports.numbers import count
    from replaybox._reports.runs import print_runs
    from replaybox._reports.terminal import make_console, say
    from replaybox._runs.folders import known_runs

    console, folders = make_console(), known_runs()
    if not folders:
        say(console, "This project has no runs yet. Make one with `sandbox eval`.")
        return
    listed = folders if everything else folders[:_MOST_RUNS]
    print_runs(console, listed)
    if len(listed) < len(folders):
        say(console, f"and {count(len(folders) - len(listed), 'earlier run')}: sandbox runs --all")
