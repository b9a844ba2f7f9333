"""`sandbox prune`."""

from pathlib import Path

import click

from replaybox._cli.options import cassettes_option


@click.command()
@click.argument("suite")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--run", multiple=True, metavar="RUN", help="Keep the calls that this run used. Repeatable.")
@click.option("--write", is_flag=True, help="Delete what is listed.")
@cassettes_option
def command(suite: str, runs: tuple[str, ...], run: tuple[str, ...], write: bool, cassettes: Path | None) -> None:
    """List the cassettes that no task of SUITE has, and the calls that none of the given runs used.

    Tasks that did not run, or did not finish, are spared. Nothing is deleted without --write.
    """
    from replaybox._reports.prune import print_pruning
    from replaybox._reports.terminal import make_console
    from replaybox._running.loading import load_suite
    from replaybox._runs.folders import find_run
    from replaybox._upkeep.prune import prune

    stored, folder = [find_run(each) for each in (*run, *runs)], cassettes and cassettes.absolute()
    found = prune(load_suite(suite), stored, folder, write=write)
    print_pruning(make_console(), found, had_runs=bool(stored), written=write)
