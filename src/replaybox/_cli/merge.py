"""`sandbox merge`."""

from pathlib import Path
from typing import Any

import click

from replaybox._cli.options import gate_options, new_run_options
from replaybox._cli.outputs import output_options, take_outputs, writing


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@gate_options
@new_run_options
@output_options
def command(
    runs: tuple[str, ...],
    min_pass_k: float | None,
    baseline: str | None,
    label: str | None,
    out: Path | None,
    **given: Any,
) -> None:
    """Join the runs that `--shard` made into one, report pass^k and apply the gate.

    It needs every shard once, all from the same checkout and options.
    """
    from replaybox._reports.summary import print_summary
    from replaybox._reports.terminal import make_console
    from replaybox._runs.folders import find_result, find_run
    from replaybox._runs.shards import merge

    outputs, shards = take_outputs(given), [find_run(run) for run in runs]
    old = find_result(baseline) if baseline else None
    run, result = merge(shards, min_pass_k=min_pass_k, baseline=old, label=label, out=out)
    with writing(outputs, run, result):
        print_summary(make_console(), run, result)
    raise click.exceptions.Exit(result.exit_code)
