"""`sandbox eval`."""

from typing import Any

import click

from replaybox._cli.options import COUNT, gate_options, run_options
from replaybox._cli.outputs import output_options, take_outputs, writing
from replaybox._cli.running import evaluate


@click.command()
@click.argument("suite")
@click.option("--replay", is_flag=True, help="Tools answer from the cassettes only. The default.")
@click.option("--record", is_flag=True, help="Unknown calls run live and are added to the cassettes.")
@click.option("--live", is_flag=True, help="Every call runs live; no cassette is used.")
@click.option("-n", "--trials", type=COUNT, metavar="N", help="Trials of each task that sets none. Default: 8.")
@run_options
@gate_options
@output_options
def command(suite: str, **given: Any) -> None:
    """Run the trials of SUITE with the model live, report pass^k and apply the gate.

    By default the gate fails if any trial of a critical or regression task does.
    """
    from replaybox._reports.recording import print_kept_cassettes
    from replaybox._reports.summary import print_summary
    from replaybox._reports.terminal import make_console

    modes = [mode for mode in ("replay", "record", "live") if given.pop(mode)]
    if len(modes) > 1:
        raise click.UsageError(f"--{modes[0]} and --{modes[1]} are different modes. Choose one.")
    outputs = take_outputs(given)
    evaluation, result = evaluate(suite, {**given, "mode": modes[0] if modes else None})
    assert evaluation.stored
    console = make_console()
    with writing(outputs, evaluation.stored, result):
        print_kept_cassettes(console, evaluation.kept_cassettes)
        print_summary(console, evaluation.stored, result, scores_file=outputs.get("json"))
    raise click.exceptions.Exit(result.exit_code)
