"""`sandbox verify`."""

from pathlib import Path

import click

from replaybox._cli.options import cassettes_option, selection_options


@click.command()
@click.argument("suite")
@click.option("--update", is_flag=True, help="Take the new answers, and drop what depended on the old.")
@selection_options
@cassettes_option
def command(
    suite: str,
    update: bool,
    tasks: tuple[str, ...],
    tags: tuple[str, ...],
    kinds: tuple[str, ...],
    cassettes: Path | None,
) -> None:
    """Make the recorded calls of SUITE on the live backend, with no model, and show what has drifted.

    Writes are made again only after `setup`. The exit code is 0 if all is as recorded, 1 on drift or a changed
    signature, and 3 if something could not be checked.
    """
    from replaybox._reports.terminal import make_console
    from replaybox._reports.verify import print_conclusion, print_verification
    from replaybox._running.loading import load_suite
    from replaybox._running.selection import select_tasks
    from replaybox._upkeep.verify import exit_code, verify

    flags = {"--task": tasks, "--tag": tags, "--kind": kinds, "--cassettes": [str(cassettes)] if cassettes else []}
    again = [suite, *(word for flag, values in flags.items() for value in values for word in (flag, value))]
    folder = cassettes and cassettes.absolute()  # Before the suite is imported: it may change the working folder.
    loaded, console, checked = load_suite(suite), make_console(), []
    for found in verify(loaded, select_tasks(loaded.tasks, tasks, tags, kinds), folder, update=update):
        print_verification(console, found)
        checked.append(found)
    print_conclusion(console, checked, again, update=update)
    raise click.exceptions.Exit(exit_code(checked))
