"""`sandbox report`."""

from __future__ import annotations

from typing import Any

import click

from replaybox._cli.outputs import NEED_ONLY_COUNTS, output_options, take_outputs, write_outputs
from replaybox._errors import SandboxError


@click.command()
@click.argument("run")
@click.option("--baseline", metavar="RUN", help="Compare with this run, and report that gate's verdict.")
@output_options
def command(run: str, baseline: str | None, **given: Any) -> None:
    """Write RUN to files. With no file named, the page goes to report.html in the run's folder.

    RUN is a run's folder, a --json file or `last`. The exit code is 0 whatever the gate said.
    """
    from replaybox._evaluation.run_folders import find_result
    from replaybox._evaluation.scores.scoring import Tally, score
    from replaybox._files import shown
    from replaybox._reports.stored import find_scores
    from replaybox._reports.terminal import printable

    outputs = take_outputs(given)
    stored, result = find_scores(run)
    if stored is None and not (outputs and outputs.keys() <= NEED_ONLY_COUNTS):
        raise SandboxError(
            f"{run} holds only counts, which are enough for --markdown and --json alone. Pass the run's folder."
        )
    if baseline and stored:
        result = stored.score(find_result(baseline))
    elif baseline:
        tallies = [Tally(**task.model_dump(include=set(Tally._fields))) for task in result.tasks]
        kept = result.model_dump(include={"k", "label", "run", "provenance"})
        result = score(result.suite, result.mode, tallies, baseline=find_result(baseline), **kept)
    if stored and not outputs:
        outputs = {"html": stored.folder / "report.html"}
    write_outputs(outputs, stored, result)
    for path in filter(lambda path: path.is_file(), outputs.values()):
        click.echo(printable(f"Wrote {shown(path)}"))
