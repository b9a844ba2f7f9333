"""The commands that check the graders: regrade, label and calibrate."""

import shlex
from pathlib import Path
from typing import Any

import click
from click.exceptions import Exit

from replaybox._cli.options import FILE, gate_options, new_run_options, positive, suite_option
from replaybox._cli.outputs import exit_with, output_options, take_outputs, write_file, writing
lazy from replaybox._regrading.calibration import calibrate
lazy from replaybox._regrading.labels import Subject, add_labels, load_labels, read_labels, sample
lazy from replaybox._regrading.regrade import regrade
lazy from replaybox._reports.commands import run_argument
lazy from replaybox._reports.grading import (
    export_sheet,
    print_calibration,
    print_changes,
    print_consistency,
    ungraded_text,
)
lazy from replaybox._reports.numbers import count
lazy from replaybox._reports.summary import print_summary
lazy from replaybox._reports.terminal import make_console, one_line, say
lazy from replaybox._running.loading import suite_of
lazy from replaybox._runs.folders import find_result, find_run
lazy from replaybox._runs.records import TrialRecord
lazy from replaybox._runs.store import Run
lazy from replaybox._scores.result import EXIT_CODES


@click.command()
@click.argument("run")
@click.option(
    "--times", type=positive, default=1, metavar="N", help="Grade each trial N times; exit 1 if a grader flips."
)
@suite_option
@click.option("-k", type=positive, metavar="K", help="The k of pass^k and pass@k. Default: the run's.")
@click.option("-j", "--jobs", type=positive, metavar="N", default=8, help="Trials at once. Default: 8.")
@gate_options
@new_run_options
@output_options
def regrade_command(
    run: str, times: int, suite: str | None, baseline: str | None, out: Path | None, **given: Any
) -> None:
    """Grade the stored outcomes of RUN with today's graders, as a new run. The agent does not run.

    The exit code is the gate's. With --times it is 1 if a grader disagrees with itself, 3 if one gave no verdict,
    and otherwise 0.
    """
    if times > 1 and (baseline or given["min_pass_k"] is not None):
        raise click.UsageError("--times judges the graders, not the agent. Leave out --baseline and --min-pass-k.")
    outputs, old = take_outputs(given), find_run(run)
    # Paths are settled first, because importing the suite may change the working folder.
    given |= {"baseline": find_result(baseline) if baseline else None, "out": out and out.absolute()}
    console = make_console()
    new = regrade(old, suite_of(old, suite), times=times, **given)
    with writing(outputs, new.run, new.result):
        print_changes(console, new.changed, new.redacted)
        say(console)
        if times > 1:
            print_consistency(console, new.consistency, new.result.k, run_argument(new.run))
        else:
            print_summary(console, new.run, new.result)
    if times > 1:
        raise Exit(EXIT_CODES[new.consistency.gate])
    exit_with(new.result)


@click.command()
@click.argument("run")
@click.option("-n", "--sample", "size", type=positive, default=20, metavar="N", help="Trials to label. Default: 20.")
@click.option("--grader", default="", metavar="NAME", help="Judge only the question that this grader asks.")
@click.option("--seed", type=int, default=0, metavar="N", help="Draw another sample.")
@click.option("--export", type=FILE, metavar="FILE", help="Write the sample as CSV, to be labelled in a spreadsheet.")
@click.option("--csv", "source", type=FILE, metavar="FILE", help="Read the verdicts: columns task, trial and verdict.")
def label_command(run: str, size: int, grader: str, seed: int, export: Path | None, source: Path | None) -> None:
    """Show a sample of the trials of RUN without their grades, and save your verdicts for `sandbox calibrate`."""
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
        _ask_for_labels(stored, trials, grader)
    say(console, f"{count(len(load_labels(stored)), 'label')} saved. Next: sandbox calibrate {shlex.quote(run)}")


def _ask_for_labels(run: Run, trials: list[TrialRecord], grader: str) -> None:
    """Each verdict is saved as it is given, so that stopping loses nothing."""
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


@click.command()
@click.argument("run")
@click.option("--labels", type=FILE, metavar="FILE", help="A CSV of verdicts, in place of the run's saved labels.")
@click.option("--json", "json_file", type=FILE, metavar="FILE", help="Write the figures as JSON.")
def calibrate_command(run: str, labels: Path | None, json_file: Path | None) -> None:
    """Measure each grader of RUN against your labels: agreement, kappa, false passes and fails."""
    stored = find_run(run)
    calibration = calibrate(stored, read_labels(stored, labels) if labels else load_labels(stored))
    print_calibration(make_console(), calibration)
    if json_file:
        write_file(json_file, calibration.model_dump_json(indent=2).encode() + b"\n")
