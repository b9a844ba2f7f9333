"""`sandbox calibrate`."""

from pathlib import Path

import click

from replaybox._cli.options import FILE
from replaybox._cli.outputs import write_file


@click.command()
@click.argument("run")
@click.option("--labels", type=FILE, metavar="FILE", help="A CSV of verdicts, in place of the run's saved labels.")
@click.option("--json", "json_file", type=FILE, metavar="FILE", help="Write the figures as JSON.")
def command(run: str, labels: Path | None, json_file: Path | None) -> None:
    """Measure each grader of RUN against your labels: agreement, kappa, false passes and fails."""
    from replaybox._regrading.calibration import calibrate
    from replaybox._regrading.labels import load_labels, read_labels
    from replaybox._reports.labelling import print_calibration
    from replaybox._reports.terminal import make_console
    from replaybox._runs.folders import find_run

    stored = find_run(run)
    calibration = calibrate(stored, read_labels(stored, labels) if labels else load_labels(stored))
    print_calibration(make_console(), calibration)
    if json_file:
        write_file(json_file, calibration.model_dump_json(indent=2).encode() + b"\n")
