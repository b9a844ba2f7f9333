"""`sandbox report`."""

from typing import Any

import click

from replaybox._cli.outputs import is_standard_output, output_options, take_outputs, write_outputs


@click.command()
@click.argument("run")
@click.option("--baseline", metavar="RUN", help="Compare with this run, and report that gate's verdict.")
@output_options
def command(run: str, baseline: str | None, **given: Any) -> None:
    """Write RUN to files. With no file named, the page goes to report.html in the run's folder.

    The exit code is 0 whatever the gate said.
    """
    from replaybox._files import shown
    from replaybox._reports.stored import find_scores
    from replaybox._reports.terminal import printable
    from replaybox._runs.folders import find_result, find_run
    from replaybox._scores.scoring import rescore

    outputs = take_outputs(given) or {"html": find_run(run).folder / "report.html"}
    stored, result = find_scores(run)
    if baseline:
        old = find_result(baseline)
        result = stored.score(old) if stored else rescore(result, baseline=old)
    write_outputs(outputs, stored, result)
    for path in outputs.values():
        if path.is_file() and not is_standard_output(path):
            click.echo(printable(f"Wrote {shown(path)}"))
