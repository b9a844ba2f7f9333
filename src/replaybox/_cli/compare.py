"""`sandbox compare`."""

from typing import Any

import click

from replaybox._cli.options import COUNT
from replaybox._cli.outputs import output_options, take_outputs, writing


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("-k", type=COUNT, metavar="K", help="The k of pass^k. Default: the new run's.")
@output_options
def command(old: str, new: str, k: int | None, **given: Any) -> None:
    """Test whether pass^k has dropped from the run OLD to the run NEW.

    Each is a run's folder, a --json file or `last`. If one is live and the other replayed, this also says where each
    task's flakiness comes from.

    Exit codes: 0 no drop detected, 1 a drop, 3 unresolved or too few trials to tell.
    """
    from replaybox._reports.stored import find_scores
    from replaybox._reports.summary import print_gate
    from replaybox._reports.terminal import make_console
    from replaybox._runs.folders import find_result
    from replaybox._scores.scoring import rescore

    outputs, baseline = take_outputs(given), find_result(old)
    run, result = find_scores(new)
    result = rescore(result, k=k, baseline=baseline)
    with writing(outputs, run, result):
        print_gate(make_console(), result)
    raise click.exceptions.Exit(result.exit_code)
