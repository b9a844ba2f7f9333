"""The commands that keep recordings and simulators true (verify, confirm, check and prune), and mcp.

Some imports are inside a command, and not lazy: once the suite's folder is on `sys.path`, a file in it could hide a
module that they need.
"""

from pathlib import Path
from typing import Any

import click
from click.exceptions import Exit

from replaybox._cli.options import FILE, cassettes_option, positive, selection_options, suite_option, task_option
lazy from replaybox._integrations.hooks import opened
lazy from replaybox._integrations.llm.keys import dummy_keys, providers_of_trial
lazy from replaybox._mcp_proxy import require_sdk
lazy from replaybox._mcp_proxy.command import serve
lazy from replaybox._reports.terminal import make_console
lazy from replaybox._running.loading import load_suite, suite_of
lazy from replaybox._running.selection import select_tasks
lazy from replaybox._running.task_contexts import TaskContexts
lazy from replaybox._runs.folders import find_run
lazy from replaybox._trial.simulation.checks import refuse
lazy from replaybox._upkeep.prune import prune
lazy from replaybox._upkeep.verify import exit_code, verify


@click.command()
@click.argument("suite")
@click.option("--update", is_flag=True, help="Take the new answers, and drop what depended on the old.")
@selection_options
@cassettes_option
def verify_command(suite: str, update: bool, cassettes: Path | None, **chosen: tuple[str, ...]) -> None:
    """Make the recorded calls of SUITE on the live backend, with no model, and show what has drifted.

    Writes are made again only after `setup`. The exit code is 0 if all is as recorded, 1 on drift or a changed
    signature, and 3 if something could not be checked.
    """
    from replaybox._reports.verify import print_conclusion, print_verification

    tasks, tags, kinds = chosen["tasks"], chosen["tags"], chosen["kinds"]
    flags = {"--task": tasks, "--tag": tags, "--kind": kinds, "--cassettes": [str(cassettes)] if cassettes else []}
    again = [suite, *(word for flag, values in flags.items() for value in values for word in (flag, value))]
    folder = cassettes and cassettes.absolute()  # Importing the suite may change the working folder.
    console, loaded, checked = make_console(), load_suite(suite), []
    for found in verify(loaded, select_tasks(loaded.tasks, tasks, tags, kinds), folder, update=update):
        print_verification(console, found)
        checked.append(found)
    print_conclusion(console, checked, again, update=update)
    raise Exit(exit_code(checked))


@click.command()
@click.argument("suite")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--run", multiple=True, metavar="RUN", help="Keep the calls that this run used. Repeatable.")
@click.option("--write", is_flag=True, help="Delete what is listed.")
@cassettes_option
def prune_command(suite: str, runs: tuple[str, ...], run: tuple[str, ...], write: bool, cassettes: Path | None) -> None:
    """List the cassettes that no task of SUITE has, and the calls that none of the given runs used.

    Tasks that did not run, or did not finish, are spared. Nothing is deleted without --write.
    """
    from replaybox._reports.prune import print_pruning

    stored, folder = [find_run(each) for each in (*run, *runs)], cassettes and cassettes.absolute()
    console = make_console()
    found = prune(load_suite(suite), stored, folder, write=write)
    print_pruning(console, found, had_runs=bool(stored), written=write)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--cassette", required=True, type=FILE, help="The cassette file.")
@click.option("--record", is_flag=True, help="Send unknown calls to the real server, and add them.")
@click.option("--fresh", is_flag=True, help="Record into an empty cassette, which replaces the old one on success.")
@click.option("--setup", metavar="COMMAND", help="Puts the real backend in its starting state before live calls.")
@click.option("--tools", metavar="JSON", help='Tool options, such as \'{"refund": {"ignore": ["reason"]}}\'.')
@click.option("--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="An HTTP header for a URL.")
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND|URL")
def mcp_command(cassette: Path, server: tuple[str, ...], record: bool, fresh: bool, **given: Any) -> None:
    """Stand in for an MCP server, from a cassette.

    Put this command in your agent's MCP configuration in place of the real server's. It speaks stdio. Without
    --record the real server is neither started nor contacted. Exits with 3 after a miss, drift or an outage.
    """
    require_sdk()
    if (record or fresh) and not server:
        raise click.UsageError("Recording needs the real server: end the command with -- COMMAND or -- URL.")
    if reason := serve(cassette, server, record=record or fresh, fresh=fresh, **given):
        click.echo(reason, err=True)
        raise Exit(3)


@click.command()
@click.argument("run")
@task_option
@click.option("--sample", type=positive, metavar="N", help="Only N of the decided trials, chosen at random.")
@suite_option
def confirm_command(run: str, tasks: tuple[str, ...], sample: int | None, suite: str | None) -> None:
    """Play the trials of RUN again on the live backend, and compare every answer, the final state and the verdict.

    The model is played back, so it costs no tokens. A trial that differs becomes unresolved. With no `setup`, no write
    is sent. The exit code is 0 if all agree, 1 for a difference, and 3 if something went unchecked.
    """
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


@click.command()
@click.argument("suite")
@cassettes_option
def check_command(suite: str, cassettes: Path | None) -> None:
    """Run each simulator of SUITE on every recorded call of its tool, with no model and no backend.

    It lists each tool with its number of checks. The exit code is 0, or 2 if a simulator differs from a recording.
    """
    from replaybox._reports.checks import print_checks

    folder = cassettes and cassettes.absolute()  # Importing the suite may change the working folder.
    console, loaded = make_console(), load_suite(suite)
    contexts = TaskContexts(loaded, loaded.settings, "replay", loaded.cassette_folder(folder), {})
    with opened(loaded.settings):
        checks = contexts.check_simulators()
    print_checks(console, checks, contexts.checks.recorded_calls)
    refuse(checks)
