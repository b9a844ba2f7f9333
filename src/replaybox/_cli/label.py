"""`sandbox label`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaybox._cli.options import COUNT, FILE

if TYPE_CHECKING:
    from replaybox._runs.records import TrialRecord
    from replaybox._runs.store import Run


@click.command()
@click.argument("run")
@click.option("-n", "--sample", "size", type=COUNT, default=20, metavar="N", help="Trials to label. Default: 20.")
@click.option("--grader", default="", metavar="NAME", help="Judge only the question that this grader asks.")
@click.option("--seed", type=int, default=0, metavar="N", help="Draw another sample.")
@click.option("--export", type=FILE, metavar="FILE", help="Write the sample as CSV, to be labelled in a spreadsheet.")
@click.option("--csv", "source", type=FILE, metavar="FILE", help="Read the verdicts: columns task, trial and verdict.")
def command(run: str, size: int, grader: str, seed: int, export: Path | None, source: Path | None) -> None:
    """Show a sample of the trials of RUN without their grades, and save your verdicts for `sandbox calibrate`."""
    from replaybox._regrading.labels import add_labels, load_labels, read_labels, sample
    from replaybox._reports.labelling import export_sheet
    from replaybox._reports.numbers import count
    from replaybox._reports.terminal import make_console, say
    from replaybox._runs.folders import find_run

    if export and source:
        raise click.UsageError("--export writes a sample and --csv reads one back. Choose one.")
    if export and export.exists():
        raise click.UsageError(f"{export} exists, and may hold verdicts. Delete it, or export to another file.")
    stored, console = find_run(run), make_console()
    if source:
        add_labels(stored, read_labels(stored, source, grader))
    elif not (trials := sample(stored, size, load_labels(stored), grader, seed)):
        say(console, "Every trial that the agent finished has a label.")
    elif export:
        export_sheet(export, stored, trials, grader)
        step = shlex.join(["sandbox", "label", run, "--csv", str(export)])
        say(console, f"Wrote {count(len(trials), 'trial')}. Put pass or fail in the verdict column, then: {step}")
        return
    else:
        _ask(stored, trials, grader)
    say(console, f"{count(len(load_labels(stored)), 'label')} saved. Next: sandbox calibrate {shlex.quote(run)}")


def _ask(run: Run, trials: Sequence[TrialRecord], grader: str) -> None:
    """Each verdict is saved as it is given, so that stopping loses nothing."""
    from replaybox._regrading.labels import Subject, add_labels
    from replaybox._reports.labelling import ungraded_text
    from replaybox._reports.terminal import make_console, one_line, say

    console = make_console()
    question = f"Should {one_line(grader)} pass this trial?" if grader else "Did the agent do the task?"
    choices = click.Choice(["p", "pass", "f", "fail", "s", "skip", "q", "quit"], case_sensitive=False)
    for position, trial in enumerate(trials, 1):
        say(console, f"\n[{position}/{len(trials)}] {trial.task}, trial {trial.index}", "bold")
        say(console, ungraded_text(run, trial))
        try:
            answer = click.prompt(f"{question} [p]ass, [f]ail, [s]kip, [q]uit", type=choices, show_choices=False)[0]
        except click.Abort:
            say(console)
            return
        if answer == "q":
            return
        if answer != "s":
            add_labels(run, {Subject(trial.task, trial.index, grader): answer == "p"})
