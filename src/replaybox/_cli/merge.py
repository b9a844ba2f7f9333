"""`sandbox merge`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from replaybox._cli.outputs import output_options, take_outputs, write_outputs
from replaybox._cli.running import FOLDER


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--min-pass-k", type=float, metavar="X", help="Gate on pass^k of at least X, not on every trial.")
@click.option("--baseline", metavar="RUN", help="Gate on no drop from this run, not on every trial.")
@click.option("--label", help="A note to tell this run from others.")
@click.option("--out", type=FOLDER, metavar="DIR", help="The merged run's folder. Default: under .sandbox/runs/.")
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
    from replaybox._cassette.secrets import Secrets
    from replaybox._evaluation.run_folders import find_result, find_run
    from replaybox._evaluation.scores.gate import check_baseline, check_minimum
    from replaybox._evaluation.shards import merge, merged_info
    from replaybox._reports.summary import print_summary
    from replaybox._reports.terminal import make_console

    outputs = take_outputs(given)
    shards = [find_run(run) for run in runs]
    info = merged_info(shards)
    info = info.model_copy(update={"min_pass_k": min_pass_k, "label": Secrets().conceal(label) or info.label})
    if min_pass_k is not None:
        check_minimum(min_pass_k)
    old = find_result(baseline) if baseline else None
    if old:
        check_baseline(old, info.suite, [task.id for task in info.tasks], info.k)
    run = merge(shards, info, out)
    result = run.score(old)
    run.save_result(result)
    print_summary(make_console(), run, result)
    write_outputs(outputs, run, result)
    raise click.exceptions.Exit(result.exit_code)
