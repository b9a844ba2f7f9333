"""`sandbox compare`."""

from __future__ import annotations

from pathlib import Path

import click

from replaybox._cli.running import COUNT


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("-k", type=COUNT, metavar="K", help="The k of pass^k. Default: the new run's.")
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write the new run's scores and the comparison as JSON.",
)
def command(old: str, new: str, k: int | None, json_file: Path | None) -> None:
    """Test whether pass^k has dropped from the run OLD to the run NEW.

    Each is a run's folder, a --json file or `last`. If one is live and the other replayed, this also says where each
    task's flakiness comes from.

    Exit codes: 0 no drop detected, 1 a drop, 3 unresolved or too few trials to tell.
    """
    from replaybox._evaluation.run_folders import find_result
    from replaybox._evaluation.scores.scoring import rescore
    from replaybox._evaluation.store import result_json
    from replaybox._files import replace_file
    from replaybox._reports.summary import print_gate
    from replaybox._reports.terminal import make_console

    baseline = find_result(old)
    result = rescore(find_result(new), k=k, baseline=baseline)
    print_gate(make_console(), result)
    if json_file:
        replace_file(json_file, result_json(result))
    raise click.exceptions.Exit(result.exit_code)
